"""A seeded validation split that needs neither the row count nor a list of rows."""

from collections.abc import Iterable, Iterator

import numpy as np

from distsess.formats.streams import Chunk


def split_chunks(chunks: Iterable[Chunk], share: float, seed: int, held: bool) -> Iterator[Chunk]:
    """The rows that are held out, or else the others.

    One row is drawn from each run of `1 / share`, so the size is exact to a row, a file that is
    sorted by class is split evenly, and the result does not depend on the chunks.
    """
    done = 0
    for chunk in chunks:
        rows = np.arange(done, done + len(chunk))
        runs = np.arange(max(0, int(done * share) - 1), int(rows[-1] * share) + 2)
        begins, ends = (np.ceil((runs + i) / share).astype(np.int64) for i in (0, 1))
        draws = np.random.PCG64(seed).advance(int(runs[0])).random_raw(len(runs))
        drawn = begins + (draws >> 1).astype(np.int64) % (ends - begins)
        if len(wanted := np.flatnonzero(np.isin(rows, drawn) == held)):
            yield chunk.take(wanted)
        done += len(chunk)
