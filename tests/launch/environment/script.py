"""A user's script for torchrun. It trains many times, and each rank notes how each time ended."""

import json
import os
import signal
import sys
import threading
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

import distsess as ds
from distsess.launch.environment import gathering
from tests.support.toy import Toy, settings

RANK = int(os.environ["RANK"])
notes = {}


class AtAnUpdate(ds.Hook):
    def __init__(self, deed):
        self.deed = deed

    def before_update(self, model, progress):
        if progress.updates == 5 and dist.get_rank() == 1 and not Path(self.deed).exists():
            Path(self.deed).touch()
            if self.deed == "raise":
                raise ValueError("a fault of the task")
            os.kill(os.getpid(), signal.SIGUSR1)
            threading.Event().wait(1)  # as a real update would leave time for the news to spread


def train(name, run_dir=None, task=None, deed=None, callbacks=(), **changes):
    config = settings(run_dir or name, **{"reproducible": True} | changes)
    hooks = [AtAnUpdate(deed)] if deed else []
    try:
        result = ds.TrainingSession(config, task or Toy(), callbacks, hooks).train()
        notes[name] = [result.state, result.reason, result.weights_sha256]
    except (ds.InputError, ds.RunError) as error:
        notes[name] = [type(error).__name__, str(error)]


dist.init_process_group("gloo")
events = []
# Neither the number of workers nor the address of the configuration counts here.
train("whole", callbacks=[events.append], cluster={"workers": 5, "address": "127.0.0.1:9"})
notes["workers"] = [event.workers for event in events if isinstance(event, ds.Started)]
dist.all_reduce(total := torch.tensor(RANK + 1))
notes["own group"] = total.item()
dist.destroy_process_group()

train("again", "whole")
train("refused", "whole", optimizer={"lr": 0.3})
train("signalled", deed="signal")
train("resumed", "signalled", deed="signal")
train("failed", deed="raise")
train("mended", "failed", deed="raise")
train("sharded", cluster={"sharding": "full"}, reproducible=False)
locked = Toy()
locked.lock = threading.Lock()
train("unpicklable", task=locked)
with patch.object(gathering, "_knock", side_effect=ConnectionRefusedError("a firewall")):
    train("unreachable", cluster={"timeout": "2 seconds"})
Path(f"separate-{RANK}").mkdir()
with chdir(f"separate-{RANK}"):  # the same words name another folder in each
    train("separate")
if RANK == 0:
    with patch.object(gathering, "_SECONDS_BEFORE_ADVICE", 0.1):
        train("forsaken", cluster={"timeout": "1 seconds"})
    train("alone", cluster={"launcher": "none"})
notes["left"] = [dist.is_initialized(), "ray" in sys.modules, os.environ["LOCAL_RANK"]]
Path(f"notes-{RANK}.json").write_text(json.dumps(notes))
