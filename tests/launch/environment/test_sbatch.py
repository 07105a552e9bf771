"""What train.sbatch makes of each ending, with stand-ins for srun and scontrol."""

import os
import subprocess

import pytest

from tests.support.outside import ROOT

SRUN = """#!/bin/bash
echo srun
endings=($ENDINGS)
ending=${endings[DISTSESS_ATTEMPT - 1]}
[[ $ending == [A-Z]* ]] || exit "$ending"
trap '' USR1
sleep 0.1
kill "-$ending" $PPID
sleep 0.1
exit 75
"""
SCONTROL = """#!/bin/bash
[[ $1 == show ]] && echo "PreemptEligibleTime=2026-01-02T03:04:05 PreemptTime=$PREEMPTED" || echo $1
"""


@pytest.mark.parametrize(
    ("endings", "preempted", "deeds", "status"),
    [
        ("0", "None", "srun", 0),
        ("2", "None", "srun", 2),
        ("1 137 1", "None", "srun srun srun", 1),
        ("75 75", "None", "srun srun", 75),  # distsess stop
        ("75 0", "None", "srun srun", 0),  # a signal to one node's tasks
        ("75", "2026-01-02T03:09:00", "srun requeue", 75),
        ("1 USR1", "None", "srun srun requeue", 75),
        ("TERM", "None", "srun", 75),
    ],
)
def test_it_goes_on_until_the_run_is_over_or_someone_ends_it(
    tmp_path, endings, preempted, deeds, status
):
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "ENDINGS": endings, "PREEMPTED": preempted}
    command = ["bash", ROOT / "deploy/slurm/train.sbatch"]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (ended.stdout.split(), ended.returncode) == (deeds.split(), status)
