import numpy as np
import pytest

from distsess.formats.columns import Chunk
from distsess.formats.formats import split_chunks


def rows(share, seed, held, chunk):
    chunks = [Chunk("t", "row", part, {}) for part in np.array_split(np.arange(1000), chunk)]
    return [row for part in split_chunks(chunks, share, seed, held) for row in part.places]


@pytest.mark.parametrize("share", [0.01, 0.15, 0.2, 0.5])
def test_the_sides_partition_the_rows_by_the_seed_alone(share):
    held = rows(share, 1, True, 1)
    assert len(held) == pytest.approx(1000 * share, abs=1)
    assert sorted(held + rows(share, 1, False, 7)) == list(range(1000))
    assert rows(share, 1, True, 333) == held != rows(share, 2, True, 1)


def test_the_split_is_pinned_because_a_resume_depends_on_it():
    draws = np.random.PCG64(1).random_raw(200) >> 1
    assert rows(0.2, 1, True, 3) == [5 * run + int(draw) % 5 for run, draw in enumerate(draws)]
