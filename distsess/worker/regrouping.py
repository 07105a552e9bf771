"""A worker's life from one group to the next: take a seat, catch up, follow the loop, and leave."""

import re
from collections.abc import Callable
from typing import Protocol

from distsess.config.keys import Config
from distsess.control.commands import Finish, Regroup, Train
from distsess.control.roster import Report, Seating, Standing
from distsess.engine.across import SeveralMicroBatchesError
from distsess.engine.group import Group
from distsess.engine.replica import Replica
from distsess.engine.transport import LostPeerError, naming_lost_peers
from distsess.redaction import redact
from distsess.worker import loop
from distsess.worker.leader import Leader
from distsess.worker.notes import Notes
from distsess.worker.vault import Vault


class Seat(Protocol):
    """A worker's way to the roster, and to the others."""

    first_rank: int
    """Its launcher's name for it, until it has been seated."""
    is_late: bool
    """The others were there before it."""

    def ask(self, report: Report) -> Seating | None:
        """Waits for as long as it takes. None means that the run is over."""

    def connect(self, seating: Seating, group: Group) -> None:
        """Makes `group` the group of this seating."""


class Parts(Protocol):
    """What a worker is made of. It is all made anew to start over."""

    replica: Replica | None

    def build(self) -> tuple[Replica, Vault]:
        """Makes them the first time."""

    def lead(self, generation: int, notes: Notes | None) -> Leader | None:
        """From the last commit, or from `notes`. None if those lack something."""


class Member:
    def __init__(
        self,
        config: Config,
        parts: Parts,
        seat: Seat,
        group: Group,
        still_alive: Callable[[], None],
    ) -> None:
        self._config, self._parts, self._seat, self._group = config, parts, seat, group
        self._still_alive = still_alive
        self._notes = Notes()
        self._leader: Leader | None = None

    def serve(self, seating: Seating) -> Seating | None:
        """Returns when the run is over, or with a seating that has everyone start over."""
        while True:
            trouble = self._try_to_take_part(seating)
            if self._leader and not trouble and isinstance(self._notes.command, Finish):
                self._leader.conclude()
                return None
            following = self._seat.ask(self._report(trouble))
            if following is None or following.source is None:
                return following
            seating = following

    def _try_to_take_part(self, seating: Seating) -> str | None:
        self._notes.is_current = False
        try:
            with naming_lost_peers():
                self._take_part(seating)
        except (LostPeerError, SeveralMicroBatchesError) as error:
            if isinstance(error, SeveralMicroBatchesError) and not seating.is_short:
                raise
            self._group.cut()  # at once, for those who are waiting on this rank
            return _first_sentence(error)
        return None

    def _take_part(self, seating: Seating) -> None:
        group, parts = self._group, self._parts
        self._seat.connect(seating, group)
        replica, vault = parts.build()
        if seating.source is None:
            replica.regroup()
            if group.rank:
                vault.recover()
            else:
                self._leader = parts.lead(seating.generation, None)
        else:
            self._notes = group.broadcast(self._notes, seating.source)
            self._notes.is_current = False
            vault.share_state(seating.source, seating.behind)
            replica.regroup(seating.source)
            if group.rank == 0:
                self._leader = self._leader or parts.lead(seating.generation, self._notes)
            if not group.broadcast(self._leader is not None):
                self._notes = Notes()
                return
        if self._leader:
            self._leader.start(seating, self._notes)
        loop.run(replica, vault, self._leader, self._notes, self._still_alive)

    def _report(self, trouble: str | None) -> Report:
        self._still_alive()
        last = self._notes.command
        is_saved = self._notes.is_current and isinstance(last, Regroup) and last.to_rest
        return Report(self._standing(), self._fewest(), trouble, is_saved, self._group.has_aborted)

    def _standing(self) -> Standing | None:
        """None for any doubt."""
        notes, replica = self._notes, self._parts.replica
        if not (replica and notes.is_current) or notes.is_halted or replica.is_uneven:
            return None
        # A task with collectives of its own may have kept its rank, or a group.
        if self._config.cluster.sharding or self._group.has_other_users:
            return None
        if not notes.is_done:
            if not (saved := replica.salvage()):
                return None
            if isinstance(notes.command, Train):
                notes.end(*saved)
        try:
            return Standing(notes.commands, notes.changes, replica.state.digest())
        except Exception:  # before the first update, a lazy buffer or a hook may have no state
            return None

    def _fewest(self) -> int | None:
        """With fewer than all, shards might not fit, and `ds.gather` would see part of a batch."""
        config, group = self._config, self._group
        if config.cluster.sharding or group.has_gathered or group.has_other_users:
            return None
        return 1 if config.reproducible else config.cluster.fewest


def _first_sentence(error: Exception) -> str:
    """gloo puts its source file in front and a paragraph of advice behind."""
    line = re.sub(r"^\[\S+\] ", "", redact(str(error)).strip().partition("\n")[0])
    return line.partition(". ")[0].removesuffix(".")[:200] or "a connection was lost"
