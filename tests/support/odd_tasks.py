"""Tasks that misbehave, for commands to import by name."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import torch.distributed as dist

from tests.support.toy import Toy


class Slow(Toy):
    """Sleeps in each forward pass for as long as the file `pause` says."""

    def measure(self, model, batch):
        if Path("pause").exists():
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
                attempts.write("x")
            raise ZeroDivisionError("my own mistake")
        return super().measure(model, batch)


class Unlucky(Toy):
    """Rank 1 is killed in the first attempt, and rank 0 is stuck in the second."""

    steps = 0

    def measure(self, model, batch):
        self.steps += model.training
        if self.steps == 9 and dist.is_initialized():
            if dist.get_rank() == 1 and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if dist.get_rank() == 0 and Path("stuck").exists():
                Path("stuck").unlink()
                time.sleep(3600)
        return super().measure(model, batch)


def arm_second_attempt(event):
    if getattr(event, "restarts", None) == 1:
        Path("stuck").touch()
        print("armed")
