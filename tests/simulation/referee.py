"""What must hold in every case, checked as it plays and at its end."""

import json
from collections import Counter
from typing import NamedTuple

import numpy as np

from distsess.control.roster import Seating
from distsess.store.index import Index
from distsess.store.manifest import Stamp


class BrokenError(BaseException):
    """No `except Exception` of the product's can swallow it."""


def require(condition, problem):
    if not condition:
        raise BrokenError(problem)


class Outcome(NamedTuple):
    """Without times, and without what only tells of starts."""

    decisions: dict
    callbacks: dict
    history: list
    states: dict
    """By key: the hashes in every snapshot that was ever committed."""


class Referee:
    def __init__(self, cluster, unbroken):
        self._cluster, self._files, self._unbroken = cluster, cluster.files, unbroken
        self._run, self._states = cluster.run, {}
        self.newest, self._stamp, self._names = None, Stamp(0, 0), set()
        """The manifest that a recovery would find."""
        self._leaders = {}
        """By attempt: the first generation to commit under it."""
        self._seating = Seating(0, 0, (), "")
        self._trained_in = self._committed_in = 0
        self._takers, self._late_updates = {}, Counter()
        self._harmed, self._is_in_doubt, self._harmed_in = set(), False, None
        self._has_other_size = False

    def see_harm(self, victims):
        """Work may be repeated only if this fault, or an earlier one, leaves a doubt."""
        generation = self._seating.generation
        has_settled = generation == self._trained_in == self._committed_in
        is_recovering = self._harmed_in is not None and not (
            has_settled and generation > self._harmed_in
        )
        is_changing = generation > 1 and not has_settled
        can_go_on = self._run.can_undo and not self._run.plan.config.cluster.sharding
        self._is_in_doubt = is_recovering or is_changing or not can_go_on or len(victims) > 1
        self._harmed_in = generation
        self._harmed |= {*victims}

    def see_seating(self, worker, seating):
        if seating.rank == 0:
            self._seating = seating
        if seating.source is None and self._is_in_doubt:
            self._takers.clear()

    def see_return(self, worker):
        """To the roster."""
        self._is_in_doubt |= worker.is_halted and self._harmed_in is not None

    def see_update(self, worker, chain):
        seating, run, cluster = worker.seating, self._run, self._cluster
        if seating.generation < self._trained_in:
            self._late_updates[worker] += 1  # its exchange may have ended before it was cut off
            is_one = worker.name not in cluster.members and self._late_updates[worker] == 1
            room = cluster.rooms[seating.generation].values()
            # Only the store can stop a group that has been given up as a whole.
            is_forsaken = not any(each.worker.name in cluster.members for each in room)
            require(is_one or is_forsaken, "two groups are training")
        if worker.name not in cluster.members:
            return
        self._trained_in = seating.generation
        fewest = cluster.fewest_expected if run.needs_all else run.fewest or 1
        require(seating.size >= fewest, f"{seating.size} are training, and it takes {fewest}")
        self._has_other_size |= seating.size != run.workers
        takers = self._takers.setdefault(chain, {})
        earlier = {taker for taker, when in takers.items() if when < seating.generation}
        require(earlier <= self._harmed, "a finished update is repeated")
        takers[worker] = seating.generation

    def see_change(self, worker, name):
        if name.startswith("commits/") and name in self._files:
            self._see_commit(worker, Stamp.of(name))
        require(name in self._files or name not in self._names, f"the last commit has lost {name}")

    def _see_commit(self, worker, stamp):
        generation = worker.seating.generation
        self._leaders.setdefault(stamp.attempt, (generation, worker))
        require(self._leaders[stamp.attempt][1] is worker, "two workers write under one attempt")
        leaders = [self._leaders[attempt][0] for attempt in sorted(self._leaders)]
        require(leaders == sorted(leaders), "a fenced writer's commit outranks its successor's")
        if stamp < self._stamp:
            return
        manifest = json.loads(self._files[stamp.manifest])["manifest"]
        self._cluster.note("commit", worker.name, stamp, manifest["state"]["spent"]["updates"])
        self.newest, self._stamp, self._committed_in = manifest, stamp, generation
        self._names = {stamp.manifest, *(file["name"] for file in manifest["history"])}
        for snapshot in manifest["snapshots"].values():
            self._names |= {snapshot["index"]["name"], *snapshot["files"]}
        missing = self._names - self._files.keys()
        require(not missing, f"the last commit names files that are gone: {missing}")
        for role, snapshot in manifest["snapshots"].items():
            self._see_snapshot(_key_of(role, manifest["state"]), snapshot["index"]["name"])

    def _see_snapshot(self, key, index):
        extent = Index.decode(self._files[index]).pieces[-1].extent
        data = np.frombuffer(self._files[extent.file], np.int64, 3, extent.at).tolist()
        self._states[key] = data
        require(data[-1] >= 0, "weights that are not finite have been committed")
        if self._unbroken and key in self._unbroken.states:
            compared = 1 if self._has_other_size else None
            is_same = data[:compared] == self._unbroken.states[key][:compared]
            require(is_same, f"the snapshot of key {key} is not the unbroken run's")

    def outcome(self):
        manifest, unbroken = self.newest, self._unbroken
        require(manifest["status"] == "finished", f"the last commit is {manifest['status']}")
        decisions = {**manifest["state"], "starts": None, "reason": manifest["reason"]}
        decisions["spent"]["seconds"] = None
        for tally in decisions["tallies"].values():
            tally["seconds"] = tally["since"] = None
        lines = b"".join(self._files[file["name"]] for file in manifest["history"]).splitlines()
        history = [
            event | {"at": None, "seconds": None, "spent": event["spent"]["updates"]}
            for event in map(json.loads, lines)
            if event["event"] != "Started"
        ]
        outcome = Outcome(decisions, manifest["callbacks"], history, self._states)
        for part in ("decisions", "callbacks", "history") if unbroken else ():
            ours, theirs = getattr(outcome, part), getattr(unbroken, part)
            if ours != theirs:
                raise BrokenError(f"not the unbroken run's {part}: {_difference(ours, theirs)}")
        return outcome


def _key_of(role, state):
    if role == "current":
        return state["current"]
    return (state["candidate"] if role == "candidate" else state["window"]["centre"])["key"]


def _difference(ours, theirs):
    if isinstance(ours, dict):
        return {key: (ours[key], theirs[key]) for key in ours if ours[key] != theirs[key]}
    pairs = zip([*ours, None], [*theirs, None], strict=False)
    return next(pair for pair in pairs if pair[0] != pair[1])
