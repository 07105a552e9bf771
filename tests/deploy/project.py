"""A user's project folder with a task, data and a configuration, and a view of its run."""

import json
import shutil
from pathlib import Path

import numpy as np
import yaml

import distsess as ds
from tests.deploy.paced_task import Paced
from tests.support.waiting import wait_until


class Project:
    def __init__(self, root, updates=500, **settings):
        self.folder, self.run_dir = root / "project", root / "run"
        self._events, self._slow = root / "events.jsonl", root / "slow"
        self.folder.mkdir()
        self._events.touch()
        self._slow.touch()
        shutil.copy(Path(__file__).with_name("paced_task.py"), self.folder / "mine.py")
        np.savetxt(self.folder / "rows.txt", np.random.default_rng(0).normal(size=(2000, 5)))
        self._recipe = {
            "reproducible": True,
            "batch": {"size": 8, "micro_size": 4},
            "stop": {"max_updates": updates},
            "tracking": {"enabled": False, "every": "1 updates"},
        }
        config = {
            "run_dir": str(self.run_dir),
            "task": {"name": "mine:Paced", "data": "rows.txt", "slow_while": str(self._slow)},
            "callbacks": [{"name": "mine:Probe", "path": str(self._events)}],
        }
        (self.folder / "config.yaml").write_text(yaml.safe_dump(config | self._recipe | settings))

    def hurry(self):
        self._slow.unlink()

    def events(self, kind, after=0):
        whole_lines = self._events.read_text().split("\n")[:-1]
        return [e for e in map(json.loads, whole_lines) if e["kind"] == kind and e["time"] > after]

    def wait_for(self, process, kind, after=0, **fields):
        def first():
            assert process.poll() is None, f"exit status {process.returncode}"
            matching = (e for e in self.events(kind, after) if fields.items() <= e.items())
            return next(matching, None)

        return wait_until(first, f"{kind} {fields}")

    def unbroken_sha256(self):
        """The same recipe on one worker, in this process."""
        config = ds.Config(run_dir=self.run_dir.with_name("unbroken"), **self._recipe)
        task = Paced(str(self.folder / "rows.txt"), str(self.folder / "never"))
        return ds.TrainingSession(config, task=task).train().weights_sha256
