"""Cuts a batch into micro-batches and deals them to ranks."""

from collections.abc import Sequence


def count_parts(size: int, micro_size: int | None, workers: int, smallest: int = 1) -> int:
    """With `micro_size` set, the number of workers plays no part."""
    wanted = -(-size // micro_size) if micro_size else workers
    return max(1, min(wanted, size // smallest))


def cut(size: int, parts: int, lengths: Sequence[int] | None = None) -> list[Sequence[int]]:
    """Offsets into the batch, in parts whose sizes differ by at most one."""
    if lengths is not None:
        # Longest first, dealt back and forth, so that every part costs about the same.
        dealt: list[list[int]] = [[] for _ in range(parts)]
        for turn, offset in enumerate(sorted(range(size), key=lambda at: -int(lengths[at]))):
            lap, seat = divmod(turn, parts)
            dealt[-1 - seat if lap % 2 else seat].append(offset)
        return list(dealt)
    return [share(size, part, parts) for part in range(parts)]


def share(count: int, rank: int, workers: int) -> range:
    """A rank's consecutive share of `count` things. Rank 0 always has the first."""
    return range(-(-count * rank // workers), -(-count * (rank + 1) // workers))
