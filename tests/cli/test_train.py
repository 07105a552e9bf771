import json
import re
import signal
import subprocess
import sys

import pytest

from distsess.cli.app import main
from distsess.control.order import Order
from tests.support.command import write_config
from tests.support.outside import shared


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """The command in this process. Returns standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["distsess", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capfd.readouterr()
        assert exit.value.code == status, err
        return json.loads(out) if "--json" in arguments and out else out, err

    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.slow
def test_train_status_and_evaluate_agree(cli, tmp_path):
    config = write_config(tmp_path, callbacks=["builtins:print"], tracking={"every": "20 updates"})
    result, messages = cli("train", config, "--json")
    assert cli("status", "run", "--json")[0] == result
    assert messages.count("Validation at") == len(result["validations"])
    assert messages.count("rolled back to") == len(result["rollbacks"]) == 2
    assert "Epoch 1 done" in messages and re.search(r"epoch 2 9/11 +loss .* lr 0.2 ", messages)
    assert "\x1b" not in messages
    assert "the plateau outlasted stop.max_annealings" in cli("status", "run")[0]
    evaluation, _ = cli("evaluate", "run", "--task", "tests.support.toy:Toy", "--json")
    counts = {"loss": 16, "mae": 16, "index": 5}
    assert evaluation == {"samples": 5, "metrics": result["test"], "counts": counts}
    assert "already finished" in cli("train", config)[1]
    assert "Nothing to stop" in cli("stop", "run")[1]


@pytest.mark.slow
def test_an_amendment_can_be_rehearsed_made_and_seen(cli, tmp_path):
    cli("train", config := write_config(tmp_path), "stop.max_updates=2")
    changed = (config, "stop.max_updates=4", "optimizer.lr=0.1")
    assert "pass --amend" in cli("train", *changed, status=2)[1]
    assert "would amend" in cli("train", *changed, "--amend", "--dry-run")[1]
    assert cli("train", *changed, "--amend", "--json")[0]["learning_rate"] == 0.1
    assert "optimizer.lr: 0.2 -> 0.1" in cli("status", "run")[0]


@pytest.mark.slow
def test_status_prints_a_folder_whose_name_is_not_utf8(cli, tmp_path):
    cli("train", write_config(tmp_path), "stop.max_epochs=1")
    moved = (tmp_path / "run").rename(tmp_path / "caf\udce9")
    assert r"caf\udce9/snapshots" in cli("status", moved)[0]


@pytest.mark.slow
def test_status_and_help_import_nothing_heavy(cli, tmp_path):
    cli("train", write_config(tmp_path), "stop.max_epochs=1")
    for arguments in (["status", "run"], ["--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "distsess", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert not re.search(r"\| +(torch|ray|mlflow|h5py|pandas|matplotlib)$", imports, re.M)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["bach.size=3"], "bach: unknown key; did you mean 'batch'"),
        (["batch.size"], "expected KEY=VALUE"),
        (["task={name: tests.support.toy:Toy, dropuot: 1}"], "task.dropuot: .* 'dropout'"),
        (["task=language_modle"], "did you mean 'language_model'"),
        (["task=nowhere:Task"], "no module 'nowhere'"),
        (["task={name: language_model, train: missing.txt}"], "missing.txt: no such file"),
        (["task={name: language_model, train: empty.txt}"], "empty.txt: the file is empty"),
        (["run_dir=empty.txt/run"], "run_dir: .*empty.txt is a file"),
        (["init_from=nothing"], "nothing holds no run"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(cli, tmp_path, overrides, message):
    (tmp_path / "empty.txt").touch()
    out, err = cli("train", write_config(tmp_path), *overrides, status=2)
    assert re.fullmatch(f"error: .*{message}.*\n", err)
    assert not out and {path.name for path in tmp_path.iterdir()} == {"config.yaml", "empty.txt"}


def test_a_users_error_shows_their_own_traceback(cli, tmp_path):
    _, err = cli("train", write_config(tmp_path, task="tests.support.odd_tasks:Broken"), status=1)
    assert re.findall(r'File ".*/(.*)"', err) == ["odd_tasks.py"]


def test_a_failed_run_is_still_one_json_object(cli, tmp_path):
    config = write_config(tmp_path, task="tests.support.odd_tasks:Broken")
    result, _ = cli("train", config, "--json", status=1)
    assert result["state"] == "failed"
    assert result == cli("status", "run", "--json")[0]


def test_a_dry_run_tries_the_task_and_writes_nothing(cli, tmp_path):
    plan, _ = cli("train", config := write_config(tmp_path), "--dry-run", "--json")
    assert (plan["action"], plan["parameters"], plan["updates_per_epoch"]) == ("start", 41, 11)
    _, err = cli("train", config, "--dry-run", "validation.metric=rmse", status=2)
    assert "reports no 'rmse'" in err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_penn_treebank_plan(cli, tmp_path):
    corpus = {"train": "ptb.train.txt", "validation": "ptb.valid.txt"}
    task = {split: str(shared(f"data/ptb/{name}")) for split, name in corpus.items()}
    task |= {"name": "language_model", "sequence_length": 25}
    config = write_config(tmp_path, task=task, batch={"size": 32}, validation={"per_epoch": 1})
    plan, _ = cli("train", config, "--dry-run", "--json")
    assert plan["updates_per_epoch"] == 1778
    assert plan["first_window"] == {"first": 1772, "centre": 1775, "last": 1778}


@pytest.mark.cluster
@pytest.mark.parametrize("changes", [(), ("cluster.sharding=full",)])
def test_verify_passes_a_sound_task(cli, tmp_path, changes):
    report, _ = cli("verify", write_config(tmp_path), *changes, "--json")
    assert report["matched"] and len(report["checks"]) == 2
    assert not (tmp_path / "run").exists()


@pytest.mark.cluster
def test_verify_catches_an_unseeded_generator(cli, tmp_path):
    config = write_config(tmp_path, task="tests.support.odd_tasks:Unseeded")
    out, err = cli("verify", config, status=1)
    update = Order(41, 1).samples(1, 0, 41).index(7) // 4 + 1
    assert out.count(f"DIFFERS from update {update}: loss") == 2
    assert "default_rng" in err
