"""What a user should hear about a corpus: shards that are empty, doubled, or also held out."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from distsess.errors import InputError
from distsess.formats.shards import Shard, count_of, some_of, tell
from distsess.formats.text_cache import Sequences, Tokenised


def refuse_if_empty(entries: Sequence[str], tokenised: Sequence[Tokenised]) -> None:
    if any(each.summary.sequences for each in tokenised):
        return
    problem, shards = "the shards hold no text to predict", [t.conversion.shard for t in tokenised]
    if [shard.uri for shard in shards] == [entries[0]]:
        problem = "the file holds no text to predict" if shards[0].size else "the file is empty"
    if counts := +Sequences(tokenised).counts:  # they tell what became of its rows
        problem += f" ({', '.join(f'{name}: {count:,}' for name, count in counts.items())})"
    raise InputError(f"{some_of(entries)}: {problem}")


def mention_empty(entries: Sequence[str], tokenised: Sequence[Tokenised]) -> None:
    if empty := [each.conversion.shard.name for each in tokenised if not each.summary.sequences]:
        tell(f"{some_of(entries)}: no text to predict in {count_of(empty)}: {some_of(empty)}")


def mention_copies(entries: Sequence[str], tokenised: Sequence[Tokenised]) -> None:
    """Such as a file beside its compressed self, a link, or two globs that overlap."""
    alike = defaultdict(list)
    for each in tokenised:
        if (summary := each.summary).sequences:
            alike[summary.tokens, summary.checksum].append(each.conversion.shard)
    named = set(entries)  # a plain name is meant
    copies = [
        " = ".join(shard.name for shard in shards[:2])
        for shards in alike.values()
        if len(shards) > 1 and not all(shard.uri in named for shard in shards)
    ]
    if copies:
        problem = f"these shards hold the same text, and each is read: {some_of(copies)}"
        tell(f"{some_of(entries)}: {problem}", logging.WARNING)


def mention_overlap(
    entry: str, shards: Sequence[Shard], trained: Mapping[str, Sequence[Shard]]
) -> None:
    """A folder of all three splits is easily named for training. A plain name is meant."""
    held_out = {str(shard.stamp) for shard in shards}
    for path, found in trained.items():
        both = [shard.name for shard in found if str(shard.stamp) in held_out and shard.uri != path]
        if both and path != entry:
            problem = f"{path} takes in what is also held out as {entry}: {some_of(both)}"
            tell(f"task.train: {problem}", logging.WARNING)
