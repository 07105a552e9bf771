"""A run folder in memory. Each request takes a seeded time, in which anything else may happen."""

from distsess.store.folder import Folder
from distsess.store.index import Extent, Index, Piece, digests_of


class Storage(Folder):
    """`files` is the same for every process. The driver's own requests take no time."""

    def __init__(self, files, process=None, seconds=lambda: 0.0, after_change=lambda name: None):
        self.uri, self.remote = "/run", False
        self._files, self._process = files, process
        self._seconds, self._after_change = seconds, after_change

    @property
    def hasty(self):
        return self

    def names(self, directory=""):
        self._ask()
        return sorted(name for name in self._files if name.startswith(directory))

    def holds(self, name):
        return name in self._files

    def read(self, name):
        self._ask()
        return self._files.get(name)

    def read_into(self, name, spans):
        if (data := self.read(name)) is None:
            return False
        for at, memory in spans:
            memory[:] = data[at : at + len(memory)]
        return True

    def write(self, name, data):
        self._ask(is_change=True)
        self._files[name] = data
        self._after_change(name)

    def create(self, name, data):
        self._ask(is_change=True)
        return self._files.setdefault(name, data) is data

    def delete(self, name):
        self._ask(is_change=True)
        self._files.pop(name, None)
        self._after_change(name)

    def _ask(self, is_change=False):
        if self._process:
            self._process.sleep(self._seconds() * (1 if is_change else 0.1))
            if is_change:
                self._process.step()


def write_pieces(folder, stem, arrays, earlier):
    """The bytes end to end, since HDF5 would take longer than all the rest."""
    index, file, data = Index(), f"{stem}.h5", b""
    for name, array in arrays.items():
        own = array.bytes.data
        extent = Extent(file, len(data), len(own), len(own), digests_of(own, len(own)))
        index.pieces.append(Piece(name, array.dtype, array.data.shape, array.first_row, extent))
        data += own
    index.files[file] = len(data)
    folder.write(file, data)
    return index
