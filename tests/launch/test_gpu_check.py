"""The logic of `make gpu-check`, on the CPU."""

import os
import re
import subprocess
import sys
import time

import pytest
import torch

from benchmarks import gpu_check
from tests.support.outside import ROOT, program


def test_it_runs_with_neither_ray_nor_mlflow(tmp_path):
    for name in ("ray", "mlflow"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    options = [f"PYTHON={sys.executable}", "OPTIONS=--device cpu NCCL reproducible"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    table = subprocess.check_output(
        [program("make"), "gpu-check", *options], cwd=ROOT, env=environment, text=True
    )
    assert re.findall("passed|failed|skipped", table) == ["skipped", "skipped", "passed"]
    assert "No GPU used" in table and "killed on 2, resumed on 3" in table


def test_a_wrong_result_and_a_missing_gpu_are_failures(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(gpu_check.Machine, "train", lambda *_, **__: None)
    monkeypatch.setattr(gpu_check.ds, "load", lambda _, task: task.model())  # untrained
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--device", "cpu", "one worker"])
    assert gpu_check.main() == 1
    assert re.search(r"one worker +failed.*error 1e\+00", capsys.readouterr().out)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main()
    assert "finds no GPU" in capsys.readouterr().err


def test_an_old_torch_skips_sharding_and_a_hang_fails(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0+cu128"))
    sharded = gpu_check.checks(gpu_check.Machine("cpu"))["sharded resize"]
    state, why = gpu_check.outcome(sharded, 60)
    assert state == "skipped" and "needs torch 2.13" in why
    assert gpu_check.outcome(lambda: time.sleep(60), 1) == ("failed", "not done in 1 seconds")
