"""From a key to the state that has it, wherever that lies."""

import logging
import resource
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from distsess.config.keys import Origin
from distsess.control.weights import Array, Bytes, Weights, empty_arrays
from distsess.engine.group import Group
from distsess.engine.memory import Reserve
from distsess.engine.replica import Replica
from distsess.engine.weights import load_model, misfits
from distsess.errors import InputError
from distsess.formats.memory import free_memory
from distsess.store.folder import Folder
from distsess.store.manifest import DamageError, StoredSnapshot
from distsess.store.pieces import write_together
from distsess.store.reader import Reader
from distsess.store.record import starting_point
from distsess.store.recovery import Recovered, recover
from distsess.store.snapshot import Snapshot
from distsess.store.writer import Writer

_ROOM_TO_PREPARE = 4
"""Free memory over the state's size. A run that is short of it may get by on a late first copy."""


class Vault:
    """Every rank has one. A state comes from its memory, the run folder, another run, or a peer.

    It holds at most one copy of the rank's state in host memory: the last that it captured or read.
    The keepers are the ranks that write and read: all of a sharded model's, and otherwise rank 0,
    which passes on what it reads. Every rank makes the same calls, but only rank 0 has a `writer`.
    Its heir, the last rank, captures too, in case rank 0 dies before its copy has been written.
    """

    def __init__(self, replica: Replica, folder: Folder, origin: Origin | None) -> None:
        self._replica, self._folder, self._origin = replica, folder, origin
        self._share = replica.state.share()
        self._keepers = replica.group if self._share else Group()
        self.peers = self._keepers.twin()
        """The keepers, for their writing threads."""
        self.reader = Reader(folder)
        self.writer: Writer | None = None
        self._thread = ThreadPoolExecutor(1, "distsess-pieces")
        self._writing: Future[object] | None = None
        self._reserves: defaultdict[str, Reserve] = defaultdict(Reserve)
        self._held: dict[int | StoredSnapshot, Weights] = {}
        self._is_prepared = False

    @property
    def _is_keeper(self) -> bool:
        return bool(self._share) or self._replica.group.rank == 0

    @property
    def spare(self) -> tuple[int, Weights] | None:
        """The last state that it captured, with its key."""
        return next(((k, w) for k, w in self._held.items() if isinstance(k, int)), None)

    def recover(self) -> Recovered | None:
        """The commit to go on from, on rank 0. Checking a state and reading it are one pass."""
        keepers = self._keepers
        if self._replica.group.rank:
            request: tuple[str, StoredSnapshot] | None
            while self._is_keeper and (request := keepers.broadcast(None)):
                self._examine(*request)
            return None
        last = recover(
            self._folder,
            examine=lambda *request: self._examine(*keepers.broadcast(request)),
            across_amendments=False,
        )
        keepers.broadcast(None)
        return last

    def _examine(self, role: str, stored: StoredSnapshot) -> None:
        damage = None
        try:
            if role == "current":
                self._read(stored)
            self.reader.check(stored, self._share, frames=not self._keepers.rank)
        except DamageError as error:
            damage = error
        for each in filter(None, self._keepers.gather(damage)):
            raise each

    def prepare(self) -> None:
        """After an update. Fresh memory would make the first capture many times slower.

        The sizes are estimates, since a `state_dict` may run the task's code.
        """
        state, group = self._replica.state, self._replica.group
        if self._is_prepared or self._share or group.rank not in (0, group.size - 1):
            return
        self._is_prepared = True
        is_all_copied = not state.has_constants
        weights = [p for p in state.model.parameters() if p.requires_grad or is_all_copied]
        moments = [getattr(each, "state", None) for each in state.optimizers.members]
        sizes = {"model": _bytes_in(weights), "optimizer": _bytes_in(moments)}
        is_capped = resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
        if not is_capped and _ROOM_TO_PREPARE * sum(sizes.values()) < free_memory():
            for part, size in sizes.items():
                self._reserves[part].prepare(size)

    def capture(self, key: int, describe: Callable[[Weights], Snapshot] | None) -> bool:
        """Starts to store the replica's state. False if that is not finite."""
        group = self._replica.group
        if not self._is_keeper:
            if group.rank == group.size - 1:
                self._copy(key)
            return True
        if self._stored(key):
            return True
        if not all(self._keepers.each_ranks(self._replica.state.is_finite())):
            return False
        weights = self._copy(key)
        if self.writer and describe:
            self.writer.store(key, describe(weights))
        else:
            self._writing = self._thread.submit(self._write, key)
        return True

    def _copy(self, key: int) -> Weights:
        self._held.clear()
        self._held[key] = self._replica.state.capture(self._lend)
        return self._held[key]

    def _write(self, key: int) -> None:
        write_together(self.peers, self._folder, self._held[key].arrays)

    def _stored(self, key: int) -> StoredSnapshot | None:
        """This waits for the last copy's write, which frees its memory."""
        if self._writing:
            self._writing.result()
        return self._keepers.broadcast(self.writer.snapshot(key) if self.writer else None)

    def restore(self, key: int, amended: bool) -> None:
        weights = self._find(key) if self._is_keeper else None
        if not (self._share and weights):
            weights = self._from_rank(0, weights)
        if key:
            self._replica.restore(weights, amended)
        else:
            self._take_initial(weights)
        if self._replica.state.has_constants and key not in self._held:
            self.release()  # what was read holds them a second time, which a capture does not

    def share_state(self, source: int, behind: Collection[int]) -> None:
        """The ranks that are `behind` take the state that the rank `source` has."""
        if behind:
            replica, rank = self._replica, self._replica.group.rank
            weights = self._from_rank(source, replica.state.capture() if rank == source else None)
            if rank in behind:
                replica.restore(weights, amended=False)

    def release(self) -> None:
        """Gives its memory back."""
        self._held.clear()
        while self._reserves:
            self._reserves.popitem()[1].stop_preparing()

    def _lend(self, part: str, size: int) -> Bytes:
        return self._reserves[part].lend(size)

    def _find(self, key: int) -> Weights:
        if not key:
            return self._initial()
        if key in self._held:
            return self._held[key]
        stored = self._stored(key)
        assert stored, "the coordinator restores only what it has had captured"
        return self._read(stored)

    def _initial(self) -> Weights:
        assert self._origin, "the weights that a seed gives are never returned to"
        run, reading = self._origin.run, (("model",), self._lend, self._share)
        if self._keepers.rank:  # rank 0 chooses, since the other run may be going on
            return Reader(Folder(run)).read(self._keepers.broadcast(None), *reading).weights
        stored, snapshot = starting_point(run, *reading)
        self._keepers.broadcast(stored)
        return snapshot.weights

    def _read(self, stored: StoredSnapshot) -> Weights:
        if stored not in self._held:
            self._held.clear()
            self._held[stored] = self.reader.read(stored, None, self._lend, self._share).weights
        return self._held[stored]

    def _from_rank(self, source: int, weights: Weights | None) -> Weights:
        """Array by array, since pickling would hold two more copies of a large model."""
        group = self._replica.group
        distinct = list(dict.fromkeys(weights.arrays.values())) if weights else []
        places = {array: at for at, array in enumerate(distinct)}
        layouts = [(array.data.shape, array.dtype) for array in distinct]
        names = {name: places[array] for name, array in weights.arrays.items()} if weights else {}
        structure, layouts, names = group.broadcast(
            (weights.structure, layouts, names) if weights else None, source
        )
        if weights is None:
            empty = zip(empty_arrays(layouts, "all"), layouts, strict=True)
            distinct = [Array(data, dtype) for data, (_, dtype) in empty]
            weights = Weights(structure, {name: distinct[at] for name, at in names.items()})
        group.broadcast_tensors([torch.from_numpy(array.data) for array in distinct], source)
        return weights

    def _take_initial(self, weights: Weights) -> None:
        origin, model = self._origin, self._replica.model
        assert origin
        left_out = misfits(model, weights)
        listed = "".join(f"\n  {name}: {why}" for name, why in left_out.items())
        if origin.strict:
            try:
                load_model(model, weights)  # a module may adapt what looks like a misfit
            except InputError as error:
                raise InputError(
                    f"init_from: the task's model does not fit the stored weights:"
                    f"{listed or error}\nTo take those that fit, set init_from: "
                    f"{{run: {origin.run}, strict: false}}."
                ) from None
        elif model.state_dict().keys() <= left_out.keys():
            raise InputError(f"init_from: no stored tensor fits the task's model:{listed}")
        else:
            if left_out and self._replica.group.rank == 0:
                message = "init_from: took every tensor but these:%s"
                logging.getLogger("distsess").warning(message, listed)
            load_model(model, weights, without=left_out)
        self._replica.state.optimizers.follow_new_weights()


def _bytes_in(nest: object) -> int:
    tensors = (leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor))
    return sum(t.nbytes for t in tensors if t.layout == torch.strided and not is_lazy(t))
