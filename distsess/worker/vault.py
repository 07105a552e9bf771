"""From a key to the state that has it, wherever that lies."""

import logging
from collections import defaultdict
from collections.abc import Callable

import torch

from distsess.config.keys import Origin
from distsess.control.weights import Array, Bytes, Weights, empty_arrays
from distsess.engine.memory import Block
from distsess.engine.replica import Replica
from distsess.engine.weights import load_model, misfits
from distsess.errors import InputError
from distsess.store.folder import Folder
from distsess.store.manifest import StoredSnapshot
from distsess.store.reader import Reader
from distsess.store.record import starting_point
from distsess.store.recovery import Recovered, recover
from distsess.store.snapshot import Snapshot
from distsess.store.writer import Writer


class Vault:
    """Every rank has one. A state comes from its memory, the run folder, another run, or a peer.

    It holds at most one copy of the state in host memory: the last that it captured or read. What
    all ranks have alike is rank 0's to write and to read, and so only rank 0 has a `writer`.
    """

    def __init__(self, replica: Replica, folder: Folder, origin: Origin | None) -> None:
        self._replica, self._folder, self._origin = replica, folder, origin
        self.reader = Reader(folder)
        self.writer: Writer | None = None
        self._blocks: defaultdict[str, Block] = defaultdict(Block)
        self._held: dict[int | StoredSnapshot, Weights] = {}

    def recover(self) -> Recovered:
        """The commit to go on from. Checking its current state and reading that are one pass."""

        def examine(role: str, stored: StoredSnapshot) -> None:
            if role == "current":
                self._read(stored)
            self.reader.check(stored)

        last = recover(self._folder, examine=examine, across_amendments=False)
        assert last, "the driver wrote the first manifest"
        return last

    def capture(self, key: int, describe: Callable[[Weights], Snapshot]) -> bool:
        """Starts to store the replica's state. False if that is not finite."""
        assert self.writer
        if self.writer.snapshot(key):  # this waits for the last copy's write, freeing its memory
            return True
        self._held.clear()
        if weights := self._replica.state.capture(self._lend):
            self._held[key] = weights
            self.writer.store(key, describe(weights))
        return weights is not None

    def restore(self, key: int, amended: bool) -> None:
        """On every rank together."""
        weights = self._from_rank_0(self._find(key) if self.writer else None)
        if key:
            self._replica.restore(weights, amended)
        else:
            self._take_initial(weights)

    def release(self) -> None:
        """Gives its memory back."""
        self._held.clear()
        self._blocks.clear()

    def _lend(self, part: str, size: int) -> Bytes:
        return self._blocks[part].lend(size)

    def _find(self, key: int) -> Weights:
        assert self.writer
        if not key:
            assert self._origin, "the weights that a seed gives are never returned to"
            return starting_point(self._origin.run, ("model",), self._lend)[1].weights
        if key in self._held:
            return self._held[key]
        stored = self.writer.snapshot(key)
        assert stored, "the coordinator restores only what it has had captured"
        return self._read(stored)

    def _read(self, stored: StoredSnapshot) -> Weights:
        if stored not in self._held:
            self._held.clear()
            self._held[stored] = self.reader.read(stored, lend=self._lend).weights
        return self._held[stored]

    def _from_rank_0(self, weights: Weights | None) -> Weights:
        """Array by array, since pickling would hold two more copies of a large model."""
        group = self._replica.group
        distinct = list(dict.fromkeys(weights.arrays.values())) if weights else []
        places = {array: at for at, array in enumerate(distinct)}
        layouts = [(array.data.shape, array.dtype) for array in distinct]
        names = {name: places[array] for name, array in weights.arrays.items()} if weights else {}
        structure, layouts, names = group.broadcast(
            (weights.structure, layouts, names) if weights else None
        )
        if weights is None:
            empty = zip(empty_arrays(layouts, "all"), layouts, strict=True)
            distinct = [Array(data, dtype) for data, (_, dtype) in empty]
            weights = Weights(structure, {name: distinct[at] for name, at in names.items()})
        group.broadcast_tensors(torch.from_numpy(array.data) for array in distinct)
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
