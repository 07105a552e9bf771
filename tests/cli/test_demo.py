import json
import math
import subprocess
import sys
from collections import Counter

import pytest

from distsess.cli import demo
from distsess.control.config import Config
from distsess.errors import InputError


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


@pytest.mark.cluster
def test_the_demo_beats_word_frequencies_and_rolls_back(tmp_path):
    def distsess(*arguments):
        command = [sys.executable, "-m", "distsess", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    assert "2 workers" in distsess("demo").stderr
    result = json.loads(distsess("status", "demo/run", "--json").stdout)
    assert result["state"] == "finished"
    assert result["rollbacks"]
    counts = Counter((tmp_path / "demo/train.txt").read_text(encoding="utf-8").split())
    shares = [count / counts.total() for count in counts.values()]
    assert result["test"]["loss"] < 0.8 * -sum(share * math.log(share) for share in shares)
