"""Against SeaweedFS, a real S3 server."""

import threading

import pytest
import torch
from safetensors.torch import load_file

import distsess as ds
from distsess import s3
from distsess.export.formats import export_run
from distsess.store import lease
from distsess.store.folder import Folder
from distsess.store.record import read_run
from tests.support.outside import free_port
from tests.support.s3 import SECRET, uri
from tests.support.toy import Toy, essence, killed_on, settings, train, train_on

pytestmark = pytest.mark.cluster
SHORT = {"checkpoint": {"every": "5 updates"}, "reproducible": True}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return essence(train(tmp_path_factory.mktemp("run"), **SHORT))


def test_each_rank_of_a_sharded_run_stores_and_fetches_its_rows(server, tmp_path):
    run, changes = server.uri("bucket/sharded"), {**SHORT, "stop": {"max_updates": 12}}
    changes["cluster"] = {"sharding": "full"}
    killed_on(2, run, lambda event: event.spent.updates > 9, **changes)
    assert essence(train_on(3, run, **changes)) == essence(train(tmp_path, **changes))
    assert any(name.endswith("-rank2.h5") for name in Folder(run).names("snapshots"))
    export_run(run, out := tmp_path / "exported", "safetensors", Toy())
    (file,) = out.glob("*.safetensors")
    expected = ds.load(tmp_path, Toy()).state_dict()
    torch.testing.assert_close(load_file(file), expected, rtol=0, atol=0)


def test_kill_resize_damage_and_load(server, unbroken, capsys):
    run = server.uri("bucket/killed")
    killed_on(2, run, lambda event: event.spent.updates > 18, **SHORT)
    folder = Folder(run)
    newest = read_run(run).manifest.history[0].name
    folder.write(newest, b"damaged")
    result = train_on(3, run, **SHORT)
    assert essence(result) == unbroken
    assert result.candidate.path.startswith("s3://bucket/killed/snapshots/")
    assert ds.load(run, Toy())[0].weight.shape == (8, 3)
    assert len(folder.names("commits")) == 2
    shown = capsys.readouterr().err
    assert newest in shown and SECRET not in shown
    assert not any(SECRET.encode() in folder.read(name) for name in folder.names())


def test_input_files_stop_and_fresh(server):
    with server.files.open_output_stream("bucket/text.txt") as stream:
        stream.write(b"a b c\nb c d\n" * 20)
    text, run = server.uri("bucket/text.txt"), server.uri("bucket/text")
    task = {"name": "language_model", "train": text, "model": {"embedding": 4, "hidden": 4}}
    config = settings(run, task=task, stop={"max_epochs": None}, **SHORT)

    def stop(event):
        if isinstance(event, ds.EpochEnded) and event.epoch == 1:
            lease.ask_to_stop(Folder(run), lease.read_holder(Folder(run)))

    result = ds.TrainingSession(config, callbacks=[stop]).train()
    assert (result.state, result.reason) == ("interrupted", "distsess stop")
    result = ds.TrainingSession(config.updated({"stop": {"max_epochs": 1}})).train(fresh=True)
    assert result.spent.updates == 10
    assert any(name.endswith(".h5") for name in Folder(run).names("old"))


class Reading(Toy):
    def __init__(self, train):
        super().__init__()


def test_the_files_of_a_users_task_are_compared_by_content(server, tmp_path):
    task = {"name": f"{__name__}:Reading", "train": server.uri("bucket/own/rows")}
    session = ds.TrainingSession(settings(tmp_path, task=task, stop={"max_updates": 1}))
    Folder(server.uri("bucket/own")).write("rows", b"one")
    session.train()
    Folder(server.uri("bucket/own")).write("rows", b"other")
    with pytest.raises(ds.InputError, match=r'task\.train: "sha256 .* -> "sha256'):
        session.train()


def test_a_wrong_bucket_endpoint_key_or_option_is_named(server, monkeypatch):
    monkeypatch.setattr(s3, "BRIEF_SECONDS", 0)
    with pytest.raises(ds.InputError, match=r"run_dir: cannot reach .*SignatureDoesNotMatch"):
        train(server.uri("bucket/run").replace(SECRET, "mistaken"))
    with pytest.raises(ds.InputError, match="did you mean 'region'"):
        train(server.uri("bucket/run") + "&regio=x")
    with pytest.raises(ds.InputError, match="run_dir: there is no bucket 'nowhere'"):
        train(server.uri("nowhere/run"))
    with pytest.raises(ds.InputError, match="run_dir: cannot reach s3://bucket/run"):
        train(uri("bucket/run", free_port()))


def test_a_short_outage_is_waited_out_and_a_long_one_loses_no_commit(server, unbroken, monkeypatch):
    run, outages = server.uri("bucket/outage"), []

    def outage(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 7:
            server.kill()
            outages.append(threading.Timer(2, server.start))
            outages[0].start()
        if isinstance(event, ds.Trained) and event.spent.updates == 21:
            outages[0].join()
            monkeypatch.setattr(s3, "OUTAGE_SECONDS", 1)
        if isinstance(event, ds.Trained) and event.spent.updates == 24:
            server.kill()

    with pytest.raises(ds.RunError, match="The last commit is whole"):
        train(run, callbacks=[outage], **SHORT)
    server.start()
    assert read_run(run).result.spent.updates >= 15
    assert essence(train(run, **SHORT)) == unbroken
