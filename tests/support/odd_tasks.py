"""Tasks that misbehave, for commands to import by name."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from tests.support.mortal import Fate
from tests.support.toy import Toy
from tests.support.waiting import wait_until


def hang(how="sleep"):
    """For ever, once it has put its process id in the file `hanging`."""
    Path("pid").write_text(str(os.getpid()))
    Path("pid").rename("hanging")
    while how == "python":
        pass
    if how == "sleep":
        time.sleep(3600)
    library = ctypes.PyDLL if how == "native with the lock" else ctypes.CDLL
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):  # no signal interrupts this deadlock
        library(None).pthread_mutex_lock(mutex)


def once(name):
    """True for the first process to ask."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Hanging(Toy):
    """Hangs at the `place` given, unless that is in the process `spared`."""

    steps = 0

    def __init__(self, place="step", how="sleep", spared=None, always=False):
        super().__init__()
        self.place, self.how, self.spared, self.always = place, how, spared, always

    def reach(self, place):
        if place == self.place and os.getpid() != self.spared and (self.always or once("hung")):
            hang(self.how)

    def __setstate__(self, state):
        vars(self).update(state)
        self.reach("unpickling")

    def dataset(self, split):
        self.reach("dataset")
        return super().dataset(split)

    def model(self):
        self.reach("model")
        return super().model()

    def measure(self, model, batch):
        self.steps += model.training
        if self.steps == 4:
            self.reach("step")
        return super().measure(model, batch)


class StuckLoader(Toy):
    def collate(self, samples):
        if get_worker_info():
            hang("native with the lock")
        return super().collate(samples)


class Slow(Toy):
    """Sleeps for as long as the file `pause` says in each forward pass but the rehearsal's."""

    def measure(self, model, batch):
        if Path("pause").exists() and (torch.is_grad_enabled() or not model.training):
            Path("pausing").touch()
            time.sleep(float(Path("pause").read_text() or 0))
        return super().measure(model, batch)


class Unseeded(Toy):
    def measure(self, model, batch):
        indices, x, y = batch
        noise = np.random.default_rng().normal() if 7 in indices and model.training else 0
        return super().measure(model, (indices, x, y + noise))


class Broken(Toy):
    def measure(self, model, batch):
        if not dist.is_initialized() or dist.get_rank() == 1:
            with Path("attempts").open("a") as attempts:
                attempts.write("x" * dist.is_initialized())  # the rehearsal is no attempt
            raise ZeroDivisionError("my own mistake")
        return super().measure(model, batch)


class Unlucky(Toy):
    """Has one mishap after another on Ray.

    A loader is killed, and then rank 1 alone gets SIGTERM while its loader is stuck. Its
    replacement hangs in `dataset`.
    """

    steps = 0

    def dataset(self, split):
        if Path("terminated").exists():
            time.sleep(3600)
        return super().dataset(split)

    def collate(self, samples):
        if get_worker_info() and Path("loading").exists() and once("loader killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if get_worker_info() and dist.get_rank() == 1 and Path("last leg").exists():
            hang("native with the lock")
        return super().collate(samples)

    def measure(self, model, batch):
        self.steps += model.training
        if model.training and dist.get_rank() == 1:
            if self.steps == 2:
                print("loading")
                Path("loading").touch()
            if self.steps == 16:
                Path("last leg").touch()
                threading.Thread(target=_terminate_once_hanging, daemon=True).start()
        return super().measure(model, batch)


class Doomed(Toy):
    """Loses rank 0, and then its heir."""

    def __init__(self):
        super().__init__()
        self.fate = Fate("fate", {("step", 3): 0, ("step", 7): 0})


class Stranded(Doomed):
    """The second replacement hangs."""

    def dataset(self, split):
        if Path("fate/step-7").exists() and os.getpid() not in {pid for _, pid in self.fate.steps}:
            hang()
        return super().dataset(split)


def _terminate_once_hanging():
    wait_until(Path("hanging").exists)
    Path("terminated").touch()
    os.kill(os.getpid(), signal.SIGTERM)
