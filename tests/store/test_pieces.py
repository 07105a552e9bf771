"""What has not changed is stored once, and what is stored is read once."""

import hashlib
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distsess as ds
from distsess.control.timeline import Progress
from distsess.control.weights import Array, Weights
from distsess.store.folder import Folder
from distsess.store.index import Index
from distsess.store.journal import Journal, stored
from distsess.store.manifest import DamageError, StoredSnapshot
from distsess.store.pieces import write_pieces
from distsess.store.reader import Reader
from distsess.store.sharing import cut_otherwise
from distsess.store.snapshot import Snapshot
from tests.store.test_damage import flip, remove
from tests.support.toy import Toy, essence, settings, train

WIDTH = 512
BASE_BYTES = 4 * WIDTH**2


class Adapted(Toy):
    """Nearly all of its model is frozen."""

    def model(self):
        linear = torch.nn.Linear
        model = torch.nn.Sequential(linear(3, WIDTH), linear(WIDTH, WIDTH), linear(WIDTH, 1))
        model[1].requires_grad_(False)
        return model


class Follow(ds.Hook):
    """Moves the frozen layer as a teacher is moved: through `.data`, which leaves no trace."""

    def __init__(self, every):
        self.every = every

    def after_update(self, model, progress):
        if progress.updates % self.every == 0:
            model[1].weight.data.lerp_(model[2].weight.data.expand(WIDTH, -1), 0.01)


def truncate_by_half(path):
    path.write_bytes(path.read_bytes()[: BASE_BYTES // 2])


def size_of(run, pattern="*"):
    return sum(path.stat().st_size for path in Path(run).rglob(pattern) if path.is_file())


def write(folder, stem, arrays, earlier=()):
    snapshot = Snapshot(Weights({"model": {}}, arrays), Progress(), {}, {})
    return write_pieces(folder, stem, snapshot.arrays(), earlier)


def read(folder, index):
    file = stored(folder, "index.json", index.encode())
    return Reader(folder).read(StoredSnapshot(file, list(index.files), "")).weights.arrays


@pytest.mark.slow
def test_a_frozen_base_is_stored_once_across_starts_and_roll_backs(tmp_path):
    changes = {"validation": {"min_improvement": 9}, "checkpoint": {"keep": "all"}}
    train(tmp_path, Adapted(), stop={"max_updates": 5}, **changes)
    result = train(tmp_path, Adapted(), **changes)
    assert result.rollbacks and len(list(tmp_path.glob("snapshots/*.json"))) > 20
    assert [path.stat().st_size > BASE_BYTES for path in tmp_path.rglob("*.h5")].count(True) == 1
    with h5py.File(result.candidate.path) as file:
        base = torch.from_numpy(file["model/1.weight"][()])
    assert torch.equal(base, ds.load(tmp_path, Adapted())[1].weight)


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 4])
def test_a_frozen_tensor_that_changes_is_stored_again(tmp_path, every):
    def run(name, updates):
        config = settings(tmp_path / name, stop={"max_updates": updates}, checkpoint={"keep": 1})
        return ds.TrainingSession(config, Adapted(validation=0), hooks=[Follow(every)]).train()

    for updates in (3, 6, 7, 11):
        resumed = run("resumed", updates)
    assert essence(resumed) == essence(run("unbroken", 11))
    with h5py.File(resumed.candidate.path) as file:
        data = b"".join(file["model"][name][()].tobytes() for name in sorted(file["model"]))
    assert hashlib.sha256(data).hexdigest() == resumed.weights_sha256
    assert size_of(tmp_path / "resumed") < 1.2 * BASE_BYTES


@pytest.mark.slow
def test_assets_are_stored_once(tmp_path):
    class Wordy(Toy):
        def prepare(self):
            self.assets.setdefault("words", [f"word{number}" for number in range(20_000)])

    train(tmp_path, Wordy(), checkpoint={"keep": "all"}, stop={"max_epochs": 2})
    assert sum(b"word19999" in path.read_bytes() for path in tmp_path.glob("snapshots/*")) == 1


@pytest.mark.parametrize("damage", [remove, truncate_by_half, flip])
def test_a_live_run_stores_a_damaged_shared_file_again(tmp_path, damage):
    def spoil(event):
        if isinstance(event, ds.Committed) and event.spent.updates == 2:
            damage(*tmp_path.glob("snapshots/*-steady.h5"))

    train(tmp_path, Adapted(validation=0), [spoil], stop={"max_updates": 6})
    assert ds.load(tmp_path, Adapted())
    (shared,) = tmp_path.glob("snapshots/*-steady.h5")
    damage(shared)
    with pytest.raises(ds.RunError, match=f"{shared} is (missing|damaged)"):
        train(tmp_path, Adapted(validation=0), stop={"max_updates": 7})


@pytest.mark.parametrize("count", [2000, 2001])
def test_h5py_finds_all_of_a_model_or_none_of_it(tmp_path, count):
    sizes = [20_000, *[1] * (count - 1)]
    arrays = {f"model/{at}": Array(np.ones(size), "float64") for at, size in enumerate(sizes)}
    write(Folder(str(tmp_path)), "only", arrays)
    with h5py.File(tmp_path / "only.h5") as file:
        assert len(file.get("model", ())) == (count if count <= 2000 else 0)
        assert file["assets"][()].tobytes() == b"{}"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's counter")
def test_a_resume_reads_each_byte_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # in a checkout, the counter would take in what `git status` reads

    class Wide(Adapted):
        def model(self):
            return super().model().requires_grad_(True)

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def note(event):
        if isinstance(event, ds.Trained):
            marks.append(bytes_read())

    changes = {"checkpoint": {"keep": 1}, "optimizer": {"lr": 1e-4}}
    for updates in (2, 3):  # the first resume imports modules
        train(tmp_path, Wide(validation=0), stop={"max_updates": updates}, **changes)
    held, marks = size_of(tmp_path, "*.h5"), [bytes_read()]
    train(tmp_path, Wide(validation=0), [note], stop={"max_updates": 4}, **changes)
    assert 3 * BASE_BYTES < held < marks[1] - marks[0] < 1.1 * held


@pytest.mark.slow
def test_ten_times_the_commits_write_about_ten_times_the_bytes(tmp_path):
    for epochs in (30, 300):
        train(
            tmp_path / str(epochs),
            Toy(samples=4, validation=2),
            stop={"max_epochs": epochs},
            validation={"patience": None, "readings": 1},
            checkpoint={"keep": "all"},
        )
    assert size_of(tmp_path / "300") < 11 * size_of(tmp_path / "30")


@given(st.lists(st.integers(0, 3 * 4096), min_size=1, max_size=200))
def test_the_journal_holds_all_that_was_appended_in_few_files(sizes):
    class Memory(dict):
        write = dict.__setitem__

    folder, journal = Memory(), Journal([])
    news = [bytes([at]) * size for at, size in enumerate(sizes)]
    for at, data in enumerate(news):
        files = journal.append(folder, str(at), data)
    assert b"".join(folder[file.name] for file in files) == b"".join(news)
    assert len(files) <= 24


def test_pieces_from_several_ranks_are_read_as_one_tensor(tmp_path):
    folder, whole = Folder(str(tmp_path)), np.arange(35, dtype=np.float32).reshape(7, 5)
    shares = [
        {"model/w": Array(whole[a:b], "float32", (a, 7))} for a, b in ((0, 4), (4, 7), (7, 7))
    ]
    others = [write_pieces(folder, f"rank{at}", shares[at], ()) for at in (1, 2)]
    arrays = read(folder, Index.joined([write(folder, "rank0", shares[0]), *others]))
    assert np.array_equal(arrays["model/w"].data, whole)


def test_many_small_tensors_come_back_and_equal_ones_stay_apart(tmp_path):
    folder = Folder(str(tmp_path))
    arrays = {
        f"model/{at}": Array(np.full(at % 3, at % 5, np.int16), "int16") for at in range(2100)
    }
    arrays["model/tied"] = arrays["model/2"]
    back = read(folder, write(folder, "first", arrays))
    assert {name: array.data.tolist() for name, array in back.items()} == {
        name: array.data.tolist() for name, array in arrays.items()
    }
    assert back["model/tied"] is back["model/2"] is not back["model/17"]


def test_a_check_finds_a_change_to_any_byte(tmp_path):
    folder = Folder(str(tmp_path))
    index = write(folder, "only", {"model/w": Array(np.ones(9), "float64")})
    snapshot = StoredSnapshot(stored(folder, "only.json", index.encode()), ["only.h5"], "")
    sound = (tmp_path / "only.h5").read_bytes()
    for at in range(0, len(sound), 61):
        (tmp_path / "only.h5").write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with pytest.raises(DamageError, match=r"only\.h5 is damaged"):
            Reader(folder).check(snapshot)


def test_a_file_that_is_mostly_outdated_is_let_go(tmp_path):
    folder = Folder(str(tmp_path))
    small, large = (Array(np.ones(size), "float64", frozen=True) for size in (10_000, 90_000))
    first = write(folder, "first", {"model/small": small, "model/large": large})
    moved = Array(large.data + 1, "float64", frozen=True)
    second = write(folder, "second", {"model/small": small, "model/large": moved}, [first])
    assert not first.files.keys() & second.files.keys()
    assert np.array_equal(read(folder, second)["model/small"].data, small.data)


def test_a_frozen_tensor_outlives_a_resize_only_where_its_rows_are_unchanged(tmp_path):
    folder, whole = Folder(str(tmp_path)), np.arange(40_000.0).reshape(100, 400)
    earlier = [write(folder, "first", {"model/base": Array(whole, "float64", frozen=True)})]

    def found(rows):
        shard = Array(rows, "float64", (50, 100), frozen=True)
        return cut_otherwise(folder, {"model/base": shard}, earlier)

    assert [piece.shape for piece in found(whole[50:])["model/base"]] == [(100, 400)]
    assert found(whole[50:] + (whole[50:] == 39_999)) == {}
