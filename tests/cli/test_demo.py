import json
import math
import random
import subprocess
import sys
from collections import Counter

import pytest

from distsess.cli import demo
from distsess.config.keys import Config
from distsess.control.events import Logged
from distsess.errors import InputError
from distsess.store.record import read_run
from tests.support.s3 import THROTTLE, Cut, Delay, Refuse


@pytest.fixture
def write_only(monkeypatch):
    monkeypatch.setattr(demo, "train", lambda config: None)


@pytest.mark.usefixtures("write_only")
def test_the_config_names_three_texts_that_share_no_sentence(tmp_path):
    folder = tmp_path / 'my: "démo" #1'
    demo.demo(folder)
    arguments = Config.from_yaml(folder / "config.yaml").task.arguments
    sentences = []
    for split in ("train", "validation", "test"):
        assert arguments[split] == str(folder / f"{split}.txt")
        lines = (folder / f"{split}.txt").read_text(encoding="utf-8").splitlines()
        assert len(lines) > 100
        sentences += lines
    assert len(set(sentences)) == len(sentences)


@pytest.mark.usefixtures("write_only")
def test_edits_are_kept_and_missing_files_come_back(tmp_path, capsys):
    demo.demo(tmp_path)
    original = (tmp_path / "test.txt").read_bytes()
    (tmp_path / "test.txt").unlink()
    (tmp_path / "config.yaml").write_text("run_dir: my runs\n")
    demo.demo(tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "run_dir: my runs\n"
    assert (tmp_path / "test.txt").read_bytes() == original
    assert "distsess status 'my runs'" in capsys.readouterr().err


def test_a_file_in_the_way_is_explained(tmp_path):
    (tmp_path / "demo").write_text("mine")
    with pytest.raises(InputError, match="cannot write the demo"):
        demo.demo(tmp_path / "demo")


def distsess(folder, *arguments):
    command = [sys.executable, "-m", "distsess", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert "2 workers" in distsess(folder, "demo").stderr
    return folder, json.loads(distsess(folder, "status", "demo/run", "--json").stdout)


@pytest.mark.cluster
def test_the_demo_beats_word_frequencies_and_rolls_back(undisturbed):
    folder, result = undisturbed
    assert (result["state"], result["skipped"]) == ("finished", [])
    assert result["rollbacks"]
    counts = Counter((folder / "demo/train.txt").read_text(encoding="utf-8").split())
    shares = [count / counts.total() for count in counts.values()]
    assert result["test"]["loss"] < 0.8 * -sum(share * math.log(share) for share in shares)


LOGGING = """
import distsess as ds

def log_value(event):
    return [ds.Log("value", event.value)] if isinstance(event, ds.Validated) else []
"""


@pytest.mark.cluster
@pytest.mark.long
def test_a_faulty_s3_logging_and_skip_spikes_change_no_bit_of_the_demo(undisturbed, proxy):
    def fault(request):
        way = draw.choice(ways) if draw.random() < 0.2 else None
        dealt[way] += 1
        return way

    (folder, expected), draw, dealt = undisturbed, random.Random(1), Counter()
    ways = [Refuse(), THROTTLE, Cut("request"), Cut("answer"), Cut("end"), Delay(0.3)]
    proxy.fault = fault
    changes = [f"run_dir={proxy.uri('bucket/demo')}", "optimizer.skip_spikes=true"]
    (folder / "mine.py").write_text(LOGGING)
    changes.append("callbacks=[mine:log_value]")
    result = json.loads(distsess(folder, "train", "demo/config.yaml", *changes, "--json").stdout)
    for key in ("state", "weights_sha256", "validations", "rollbacks", "skipped", "test"):
        assert result[key] == expected[key]
    assert min(dealt[way] for way in ways) >= 5
    history = read_run(proxy.uri("bucket/demo")).history()
    logs = [(event.spent.updates, event.value) for event in history if isinstance(event, Logged)]
    assert logs == [(each["spent_updates"], each["value"]) for each in expected["validations"]]
