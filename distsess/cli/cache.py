"""The command that shows and prunes the cache."""

import math
from collections import Counter
from typing import Annotated

import typer
from rich.filesize import decimal

from distsess.errors import InputError


def cache(
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Remove the longest unused, down to such as 50GB."),
    ] = None,
) -> None:
    """Show the cache of tokens, tables and downloads, or prune it. Live runs lose nothing."""
    from distsess.cache import cache_folder
    from distsess.formats.pruning import SECONDS_IN_USE, entries, prune

    if max_size is not None:
        removed = prune(_bytes_in(max_size))
        print(f"Removed {decimal(sum(entry.size for entry in removed))}.")
    left = entries()
    sizes, counts = Counter[str](), Counter(entry.kind for entry in left)
    for entry in left:
        sizes[entry.kind] += entry.size
    print(f"{cache_folder()} holds {decimal(sizes.total())}")
    for kind, size in sizes.most_common():
        print(f"  {kind:<20}{decimal(size):>12} in {counts[kind]:,}")
    if recent := sum(entry.size for entry in left if entry.idle < SECONDS_IN_USE):
        minutes = math.ceil(SECONDS_IN_USE / 60)
        print(f"{decimal(recent)} was in use in the last {minutes} minutes, and is not pruned.")


def _bytes_in(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise InputError(f"--max-size: expected a size such as 50GB (got {text!r})") from None
