"""Absurd settings are refused at once, and those that are only large still train."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import distsess as ds
from tests.support.command import write_config
from tests.support.outside import ROOT

LONG = "n" * 5000
MOST = 2**63 - 1


def repeated(text, times):
    return f"[&x {text}, {'*x, ' * (times - 1)}]"


REFUSED = [
    ("task.x: expands to", [f"task.x={repeated(LONG, 201)}"]),
    ("overrides: expands to", [f"task.{key}={repeated(LONG, 101)}" for key in "ab"]),
    ("overrides: more than", [f"task.{key}={repeated([1] * 300, 300)}" for key in "ab"]),
    ("written out with dots", [f"task.{LONG * 4}={dict.fromkeys(range(600), 1)}"]),
    ("cluster.threads: expected less", ["cluster.threads=100000"]),
    ("cluster.workers: expected less", ["cluster.workers=1e9"]),
    ("cluster.workers.1: expected less", ["cluster.workers=[1, 1e9]"]),
    ("batch.loader_workers: expected less", ["batch.loader_workers=100000"]),
    ("batch.size: expected less", [f"batch.size={10**400}"]),
    ("cluster: timeout: expected at most", ["cluster.timeout=1e14 seconds", "cluster.workers=2"]),
    ("checkpoint.every: expected at least", ["checkpoint.every=1e-320 seconds"]),
    ("stop.max_time: expected less", ["stop.max_time=999999999999999.9 seconds"]),
    ("stop.max_epochs: expected less", [f"stop.max_epochs={MOST + 1}"]),
    ("run_dir: a name in it is longer", [f"run_dir=runs/{'é' * 128}/a"]),
    ("run_dir: longer than the limit", [f"run_dir={'a/' * 2040}"]),
    ("run_dir: a folder's name cannot", ['run_dir="a\\0"']),
    ("init_from: a name in it is longer", [f"init_from={'a' * 256}"]),
    ("nested packages", [f"task.name={'a.' * 240}a:B"]),
    ("n...: unknown key", [f"stop.{LONG}=1"]),
    ("n...: unknown key", [f"task.{LONG}=1"]),
    ("validation.monitor.0: longer than the limit", [f"validation.monitor=[{LONG}]"]),
    ("callbacks.0: longer than the limit", [f"callbacks=[{LONG}]"]),
    *(
        (f"{key}: longer than the limit", [f"{key}={LONG * 2}"])
        for key in (
            "task.name",
            "optimizer.name",
            "validation.split",
            "validation.metric",
            "validation.statistic",
            "tracking.experiment",
            "tracking.uri",
            "cluster.address",
        )
    ),
]
LARGE = [
    *([f"optimizer.schedule.warmup=1e14 {unit}"] for unit in ("epochs", "updates", "samples")),
    ["optimizer.schedule={type: cosine, warmup: 1e13 epochs, over: 1e14 epochs}"],
    ["optimizer.schedule={type: step, every: 1e14 samples}"],
    ["optimizer.schedule={type: linear}", "stop.max_epochs=1000000000"],
    ["optimizer.schedule.warmup=1e14 epochs", f"batch={{epoch_size: 9, size: {[4] * 20_000}}}"],
    [f"{key}.every=1e14 epochs" for key in ("validation", "checkpoint", "tracking")],
    ["validation.every=1e14 updates", f"stop.max_epochs={MOST}", f"stop.max_samples={MOST}"],
    ["validation.every=1e14 samples", "stop.max_epochs=null", "stop.max_time=1e14 seconds"],
    [f"validation.{key}={MOST}" for key in ("per_epoch", "readings", "patience", "max_samples")],
    [f"batch.size={MOST}", f"batch.micro_size={MOST}", f"checkpoint.keep={MOST}"],
    ["batch.size=1e300", "checkpoint.every=1e-15 seconds", f"stop.min_epochs={MOST}"],
    [f"run_dir={'a' * 255}"],
]


def outcome(overrides, folder):
    folder.mkdir()
    os.chdir(folder)
    path = write_config(folder, task={"name": "tests.support.toy:Toy"}, stop={"max_updates": 3})
    try:
        return ds.TrainingSession(ds.Config.from_yaml(path, overrides)).train().reason
    except ds.InputError as error:
        assert list(folder.iterdir()) == [path]
        return str(error)


@pytest.mark.cluster
def test_each_is_refused_or_trains_under_a_cap_on_time_and_memory(tmp_path):
    command = [sys.executable, "-m", __name__, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads(done.stdout)
    for (expected, _), message in zip(REFUSED, outcomes, strict=False):
        assert expected in message and len(message) < 400
    assert outcomes[len(REFUSED) :] == ["max_updates"] * len(LARGE)


def test_a_key_on_s3_has_its_own_limit():
    ds.Config(run_dir=f"s3://id:{'x' * 2000}@bucket/{'a' * 900}?region={'b' * 200}")
    with pytest.raises(ds.InputError, match="run_dir: longer than the limit of 960 bytes"):
        ds.Config(run_dir=f"s3://bucket/{'a' * 961}")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    cases = [overrides for _, overrides in REFUSED] + LARGE
    print(json.dumps([outcome(case, Path(sys.argv[1], str(n))) for n, case in enumerate(cases)]))
