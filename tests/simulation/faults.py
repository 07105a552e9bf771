"""What goes wrong in a case, and how a seed chooses it."""

import random
from typing import Literal, NamedTuple

Kind = Literal["kill", "vanish", "preempt", "freeze", "partition", "split", "stop", "resize"]
"""A worker that vanishes closes no socket, as when its node dies. A partition cuts workers off from
the others and from the roster, and a split only from the others. Both still reach the store."""

HEIR, NEWCOMER = -1, None


class Fault(NamedTuple):
    kind: Kind
    rank: int | None
    step: int
    """Of that rank, counted from the fault before. At 0 it comes together with that one."""
    seconds: float = 0.0
    """Until a freeze, a partition or a split ends. At 0, a frozen worker wakes just after it has
    been given up, and is the last to hear of that."""
    workers: int = 1
    """How many are cut off, from that rank on; or the size after a resize."""


class Case(NamedTuple):
    """Its `repr` repeats it."""

    run: str
    seed: int
    faults: tuple[Fault, ...] = ()
    mail: float = 0.01
    storage: float = 0.02
    replacement: float | None = 0.3
    """Seconds that each takes. None is a replacement that comes only if the run cannot go on."""


def paced(run, seed, *faults):
    pick = random.Random(seed).choice
    paces = pick([0.002, 0.01, 0.3]), pick([0.001, 0.02, 0.2]), pick([0.01, 0.3, 2.0, None])
    return Case(run, seed, faults, *paces)


def mixed(seed, runs):
    """A fault anywhere, and up to three more, most of them while the run recovers."""
    chance = random.Random(f"faults {seed}")
    name, faults = chance.choice(list(runs)), []
    run = runs[name]
    for _ in range(chance.choice([1, 2, 2, 3, 4])):
        kind = chance.choices(Kind.__args__, [8, 2, 1, 6, 3, 1, 2, 2])[0]
        rank = chance.choice([0, 0, HEIR, chance.randrange(run.workers)])
        step = chance.randint(1, 80 if rank == 0 else 40)
        if faults:
            rank = chance.choice([rank, rank, rank, NEWCOMER])
            step = chance.choice([0, chance.randint(1, 4), chance.randint(1, 25), step])
        seconds = chance.choice([1, 8, 12, 25, 38, 45]) * chance.uniform(0.9, 1.1)
        workers = chance.choice(run.sizes if kind == "resize" else range(1, run.workers))
        lasts = kind in ("partition", "split") or (kind == "freeze" and chance.random() < 0.3)
        faults.append(Fault(kind, rank, step, round(seconds * lasts, 1), workers))
    return paced(name, seed, *faults)
