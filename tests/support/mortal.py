"""Workers that die at a chosen place, once, and a diary of what each process did."""

import os
import signal
import time
from pathlib import Path

import torch.distributed as dist

from distsess.engine.scoreboard import Scoreboard
from distsess.engine.strategy import Strategy
from distsess.store.writer import Writer
from distsess.worker.vault import Vault


def rank():
    return dist.get_rank() if dist.is_initialized() else None


class Fate:
    """`deaths` maps (place, update of progress) to a rank. `steps` lists every step taken.

    It takes hold in each process that unpickles it, so give it to the task as an attribute.
    """

    def __init__(self, folder, deaths, signal_number=signal.SIGKILL):
        self.folder, self.deaths, self.signal_number = Path(folder), deaths, signal_number
        self.folder.mkdir(parents=True, exist_ok=True)

    def __setstate__(self, state):
        vars(self).update(state)
        if not hasattr(Strategy, "is_mortal"):
            Strategy.is_mortal = True
            self._take_hold()

    def meet(self, place, update):
        mark = self.folder / f"{place}-{update}"
        if self.deaths.get((place, update), -1) == rank() and not mark.exists():
            mark.write_text(str(os.getpid()))
            os.kill(os.getpid(), self.signal_number)

    @property
    def steps(self):
        """Each is (update of progress, pid)."""
        lines = (self.folder / "steps").read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    @property
    def met(self):
        return sum((self.folder / f"{place}-{update}").exists() for place, update in self.deaths)

    @property
    def all_met(self):
        return self.met == len(self.deaths)

    def _take_hold(self):
        post, step, capture = Scoreboard.post, Strategy.step, Vault.capture
        write = Writer._write_snapshot

        def mortal_post(board, batch, mine):
            self.meet("exchange", batch.start.updates)
            return post(board, batch, mine)

        def mortal_step(strategy, batch, *arguments):
            self.meet("step", batch.start.updates)
            step(strategy, batch, *arguments)
            with (self.folder / "steps").open("a") as file:
                file.write(f"{batch.start.updates} {os.getpid()}\n")

        def mortal_capture(vault, key, describe):
            self.meet("capture", key)
            return capture(vault, key, describe)

        def mortal_write(writer, stamp, key, box):
            if self.deaths.get(("write", key)) == 0:
                time.sleep(0.5)  # by when the replicas have moved on
            self.meet("write", key)
            write(writer, stamp, key, box)

        Scoreboard.post, Strategy.step = mortal_post, mortal_step
        Vault.capture, Writer._write_snapshot = mortal_capture, mortal_write
