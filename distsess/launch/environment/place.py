"""What torchrun or Slurm tells a process about itself, in environment variables."""

import os
import re
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from distsess.children import local_cores
from distsess.config.keys import ClusterConfig
from distsess.errors import InputError
from distsess.store.lease import TakenError

_THIS_PROCESS = uuid.uuid4().hex


@dataclass(frozen=True)
class Place:
    starter: Literal["torchrun", "srun"]
    rank: int
    size: int
    local_rank: int
    cores: int
    """Its share of this machine's."""
    master: str
    """The machine of rank 0, or under torchrun of the store that says where that is."""
    is_one_machine: bool

    def workers(self, cluster: ClusterConfig) -> int | tuple[int, int]:
        """A range stays where it can, since it decides how a batch is cut."""
        return cluster.workers if cluster.fewest <= self.size <= cluster.most else self.size


def find_place(cluster: ClusterConfig) -> Place | None:
    """torchrun comes first, since srun may have started one on each node."""
    if cluster.launcher != "none" and "TORCHELASTIC_RUN_ID" in os.environ:
        size, here = _number("WORLD_SIZE"), _number("LOCAL_WORLD_SIZE")
        master = _text("MASTER_ADDR")
        rank, local_rank = _number("RANK"), _number("LOCAL_RANK")
        cores = max(1, local_cores() // here)
        return Place("torchrun", rank, size, local_rank, cores, master, here == size)
    if cluster.launcher == "slurm" and (size := _tasks_of_srun()):
        master = os.environ.get("MASTER_ADDR") or first_host(_text("SLURM_STEP_NODELIST"))
        rank, local_rank = _number("SLURM_PROCID"), _number("SLURM_LOCALID")
        is_one_machine = _number("SLURM_STEP_NUM_NODES") == 1
        cores = _number("SLURM_CPUS_PER_TASK", 1)
        return Place("srun", rank, size, local_rank, cores, master, is_one_machine)
    return None


@contextmanager
def advising_on_slurm(cluster: ClusterConfig) -> Iterator[None]:
    """Around the training of a process that has no place, and perhaps should."""
    if cluster.launcher == "slurm" and (tasks := _number("SLURM_NTASKS", 1)) > 1:
        raise InputError(
            f"cluster.launcher: this Slurm job has room for {tasks} tasks, and only this one was "
            "started. Put srun in front of the command."
        )
    try:
        yield
    except TakenError as error:
        if (tasks := _tasks_of_srun()) < 2:
            raise
        raise TakenError(
            f"{error}\nFor the {tasks} tasks of this srun to train one run together, "
            "set cluster.launcher: slurm."
        ) from None


def slurm_step() -> str:
    """Its name, which no other step of the cluster shares."""
    parts = _text("SLURM_JOB_ID"), _number("SLURM_RESTART_COUNT", 0), _text("SLURM_STEP_ID")
    return "/".join(map(str, parts))


def repeaters() -> dict[str, str]:
    """Whatever may run this same command again, each with a word that changes when it does."""
    found = {}
    if job := os.environ.get("SLURM_JOB_ID"):
        name = f"Slurm {os.environ.get('SLURM_CLUSTER_NAME')} {job}"
        found[name] = f"{_number('SLURM_RESTART_COUNT', 0)}.{_number('DISTSESS_ATTEMPT', 1)}"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # Its run id is often "none", and it counts no restart that a new node causes. But each
        # torchrun keeps one folder for its logs, with a random name: ID_XYZ/attempt_N/RANK/FILE.
        log = os.environ.get("TORCHELASTIC_ERROR_FILE")
        agent = Path(log).parent.parent.parent.name if log else os.getppid()
        found[f"torchrun {socket.gethostname()} {agent}"] = _THIS_PROCESS
    return found


def first_host(hosts: str) -> str:
    """Of a list as Slurm writes it: `gpu[007-009,012],cpu3` begins with `gpu007`."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", hosts).partition(",")[0]


def _tasks_of_srun() -> int:
    """0 outside srun, and so also in a batch script itself."""
    return _number("SLURM_STEP_NUM_TASKS", 0)


def _text(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise InputError(
            f"{name} is not set, though this process seems to be one of torchrun's or srun's. "
            "If it is to train by itself, set cluster.launcher: none."
        )
    return value


def _number(name: str, default: int | None = None) -> int:
    if default is not None and not os.environ.get(name):
        return default
    if not (value := _text(name)).isdecimal():
        raise InputError(f"{name}: expected a whole number (got {value!r})")
    return int(value)
