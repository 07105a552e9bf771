"""The real `distsess` command, in a process of its own."""

import json
import os
import subprocess
import sys

import yaml

from distsess.store.record import read_run
from tests.support.outside import ROOT
from tests.support.toy import settings

COMMAND = [sys.executable, "-m", "distsess"]


def write_config(folder, **changes):
    changes.setdefault("task", "tests.support.toy:Toy")
    (folder / "config.yaml").write_text(yaml.safe_dump(settings(folder / "run", **changes).given()))
    return folder / "config.yaml"


def start(*arguments, prefix=(), env=(), **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(
        [*prefix, *COMMAND, *map(str, arguments)],
        text=True,
        start_new_session=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | dict(env),
        **streams | options,
    )


def finish(process, status=0):
    """Returns standard output, as JSON if it is, and standard error."""
    try:
        out, err = process.communicate(timeout=280)
    finally:
        process.kill()
    assert process.returncode == status, err
    return json.loads(out) if out.startswith("{") else out, err


def distsess(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def committed_updates(run_dir):
    return read_run(str(run_dir)).result.spent.updates if any(run_dir.glob("commits/*.json")) else 0
