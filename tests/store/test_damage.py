import shutil
from pathlib import Path

import h5py
import pytest

import distsess as ds
from distsess.store.folder import Folder
from distsess.store.manifest import list_commits, read_manifest
from distsess.store.record import read_run
from distsess.store.tracking_note import TrackingNote, is_copy, write_tracking
from tests.support.toy import Toy, contents, essence, rows, train

STEADY = {"validation": {"patience": None}, "checkpoint": {"every": "5 updates"}}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def flip_a_weight(path):
    with h5py.File(path) as file:
        at = file["model/0.weight"].id.get_offset()
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def remove(path):
    path.unlink()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "short", stop={"max_epochs": 2}, **STEADY)
    return folder / "short", train(folder / "long", stop={"max_epochs": 3}, **STEADY)


def commits(run):
    folder = Folder(str(run))
    return [(stamp, read_manifest(folder, stamp)) for stamp in list_commits(folder)]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [truncate, flip, remove])
@pytest.mark.parametrize("part", ["manifest", "snapshot", "index", "history"])
def test_a_damaged_commit_falls_back_and_names_the_file(tmp_path, runs, damage, part, capsys):
    run = shutil.copytree(runs[0], tmp_path / "run")
    stamp, newest = commits(run)[0]
    name = {
        "manifest": stamp.manifest,
        "snapshot": newest.snapshots["current"].files[0],
        "index": newest.snapshots["current"].index.name,
        "history": newest.history[-1].name,
    }[part]
    damage(run / name)
    assert essence(train(run, stop={"max_epochs": 3}, **STEADY)) == essence(runs[1])
    assert f"older commit: {run / name} is" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip, remove])
@pytest.mark.parametrize("directory", ["commits", "snapshots"])
def test_with_nothing_intact_it_fails_and_deletes_nothing(tmp_path, runs, directory, damage):
    run = shutil.copytree(runs[0], tmp_path / "run")
    for path in list((run / directory).iterdir()):
        damage(path)
    before = contents(run)
    with pytest.raises(ds.RunError, match=f"(?s)no commit .* is intact.*{directory}/"):
        train(run, **STEADY)
    assert contents(run) == before


NEVER_BETTER = {"validation": {"min_improvement": 9, "patience": None}}


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_weight, remove])
@pytest.mark.parametrize("epochs", [2, 3])
def test_a_lost_candidate_does_not_block_a_resume(tmp_path, damage, epochs, capsys):
    first = train(tmp_path, stop={"max_epochs": 2}, **NEVER_BETTER)
    damage(Path(first.candidate.path))
    with pytest.raises(ds.RunError, match="or train again"):
        ds.load(tmp_path, Toy())
    result = train(tmp_path, stop={"max_epochs": epochs}, **NEVER_BETTER)
    said = capsys.readouterr().err
    assert "candidate of epoch 1, update 8" in said and first.candidate.path in said
    unbroken = train(tmp_path / "unbroken", stop={"max_epochs": epochs}, **NEVER_BETTER)
    assert (result.state, result.weights_sha256) == ("finished", unbroken.weights_sha256)
    _, x, y = Toy().collate(rows("test", 5))
    error = (ds.load(tmp_path, Toy())(x)[:, 0] - y).square().mean().item()
    assert (result.candidate.epoch, result.test["loss"]) == (epochs, pytest.approx(error))


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["centre", "history"])
def test_nor_does_any_other_file_but_the_current_state(tmp_path, lost, capsys):
    def crash(event):
        if isinstance(event, ds.Committed) and event.spent.updates == 9:
            raise KeyError

    changes = {"checkpoint": {"keep": 1}, "stop": {"max_epochs": 2}, **NEVER_BETTER}
    with pytest.raises(KeyError):
        train(tmp_path, callbacks=[crash], **changes)
    ((_, manifest),) = commits(tmp_path)
    history = [file.name for file in manifest.history]
    for name in history if lost == "history" else manifest.snapshots[lost].files:
        remove(tmp_path / name)
    result = train(tmp_path, **changes)
    assert "is lost" in capsys.readouterr().err
    assert result.weights_sha256 == train(tmp_path / "unbroken", **changes).weights_sha256


def test_it_never_falls_back_to_before_the_first_update(tmp_path):
    train(tmp_path, stop={"max_updates": 2}, checkpoint={"keep": "all"})
    for path in (tmp_path / "snapshots").iterdir():
        flip(path)
    with pytest.raises(ds.RunError, match="no commit"):
        train(tmp_path)


def test_a_damaged_candidate_is_never_loaded(tmp_path, runs):
    run = shutil.copytree(runs[0], tmp_path / "run")
    for path in (run / "snapshots").glob("*.h5"):
        flip_a_weight(path)
    with pytest.raises(ds.RunError, match="is damaged"):
        ds.load(run, Toy())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lease.json", "history.csv", "attempts/00000002"])
def test_files_outside_the_commits_do_not_matter(tmp_path, runs, name):
    run = shutil.copytree(runs[0], tmp_path / "run")
    truncate(run / name)
    assert essence(train(run, stop={"max_epochs": 3}, **STEADY)) == essence(runs[1])


def test_a_folder_is_a_copy_only_while_its_original_holds_the_run(tmp_path):
    original = Folder(str(tmp_path / "a"))
    write_tracking(original, note := TrackingNote("id", "uri", place=original.place))
    (tmp_path / "link").symlink_to("a")
    copy = Folder(str(shutil.copytree(tmp_path / "a", tmp_path / "b")))
    assert is_copy(copy, note) and not is_copy(Folder(str(tmp_path / "link")), note)
    shutil.rmtree(tmp_path / "a")
    assert not is_copy(copy, note)


def test_a_copy_without_the_attempts_still_moves_forward(tmp_path, runs):
    run = shutil.copytree(runs[0], tmp_path / "run")
    train(run, stop={"max_updates": 23}, **STEADY)
    shutil.rmtree(run / "attempts")
    train(run, stop={"max_updates": 26}, **STEADY)
    assert read_run(str(run)).result.spent.updates == 26


@pytest.mark.slow
@pytest.mark.parametrize("keep", [1, 3])
def test_retention_keeps_distinct_states_and_always_the_candidate(tmp_path, keep):
    (tmp_path / "snapshots").mkdir()
    (tmp_path / "snapshots/mine.h5").write_text("a user's own file")
    changes = {"validation": {"patience": None, "min_improvement": 9}, "stop": {"max_epochs": 3}}
    result = train(tmp_path, checkpoint={"keep": keep}, **changes)
    kept = commits(tmp_path)
    assert [manifest.state.current for _, manifest in kept] == [33, 32, 31][:keep]
    assert result.candidate.epoch == 1 and ds.load(tmp_path, Toy())
    named = {name for _, manifest in kept for name in manifest.names} | {"snapshots/mine.h5"}
    folder = Folder(str(tmp_path))
    assert {*folder.names("snapshots"), *folder.names("history")} == named


def test_a_damaged_commit_does_not_count_as_kept(tmp_path):
    changes = {"checkpoint": {"every": "2 updates", "keep": 3}}
    train(tmp_path, Toy(validation=0), stop={"max_updates": 6}, **changes)
    flip(tmp_path / commits(tmp_path)[0][1].snapshots["current"].files[0])
    train(tmp_path, Toy(validation=0), stop={"max_updates": 5}, **changes)
    assert [manifest.state.current for _, manifest in commits(tmp_path)] == [5, 4, 2]


@pytest.mark.slow
def test_retention_leaves_the_files_of_a_later_attempt(tmp_path):
    def plant(event):
        if isinstance(event, ds.Validated):
            later.write_bytes(b"")

    later = tmp_path / "snapshots/update9-0099-000001.h5"
    train(tmp_path, callbacks=[plant], stop={"max_epochs": 2})
    assert later.exists()
