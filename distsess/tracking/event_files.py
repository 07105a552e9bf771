"""A folder of TensorBoard's event files, on disk or S3.

TensorBoard reads them in the order of their names and never goes back. So a file is only ever
lengthened, by the writer that began it, and whoever finds another's writing begins the next one.
That also leaves behind a record that a kill has cut short.
"""

import io
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from distsess import files

_NAME = re.compile(r"events\.out\.tfevents\.(\d{10})\.distsess")
_FULL_ON_S3 = 2**20  # where each addition uploads the file again


class EventFiles:
    def __init__(self, uri: str) -> None:
        self._bucket = files.bucket_of(uri) if files.is_remote(uri) else None
        self._root = self._bucket.key if self._bucket else uri
        self._known: dict[str, int] | None = None
        self._own = ""
        self._content = b""
        """Of our own file, on S3."""

    def have_changed(self) -> bool:
        """Other than by `append`, since the last `read`."""
        return self._sizes() != self._known

    def read(self) -> Iterator[Event]:
        self._known, self._own = None, ""
        sizes = self._sizes()
        with tempfile.TemporaryDirectory(prefix="distsess-") as scratch:
            for name in sorted(sizes):
                path = Path(scratch if self._bucket else self._root, name)
                if self._bucket:
                    self._bucket.download(f"{self._root}/{name}", path)
                yield from map(Event.FromString, RawEventFileLoader(str(path)).Load())
        self._known = sizes

    def append(self, events: Iterable[Event], began: float) -> None:
        """After a failure, the files count as changed."""
        known, self._known = self._known, None
        assert known is not None, "they have been read"
        name = self._own if len(self._content) < _FULL_ON_S3 else ""
        if is_new := not name:
            last = _NAME.fullmatch(max(known, default=""))
            name = f"events.out.tfevents.{int(last[1]) + 1 if last else 1:010}.distsess"
            # Without this, TensorBoard would take an earlier step for a restart, and drop points.
            events = [Event(wall_time=began, file_version="brain.Event:2"), *events]
        data = _encoded(events)
        if self._bucket:
            self._upload(name, data if is_new else self._content + data, is_new)
        else:
            Path(self._root).mkdir(parents=True, exist_ok=True)
            with Path(self._root, name).open("xb" if is_new else "ab") as file:
                file.write(data)
        self._own, self._known = name, known | {name: known.get(name, 0) + len(data)}

    def _upload(self, name: str, content: bytes, is_new: bool) -> None:
        assert self._bucket
        key = f"{self._root}/{name}"
        if not is_new:
            with tempfile.NamedTemporaryFile(prefix="distsess-") as file:
                Path(file.name).write_bytes(content)
                self._bucket.upload(Path(file.name), key)
        elif not self._bucket.create(key, content):
            raise FileExistsError(f"another writer has begun {name}")
        self._content = content

    def _sizes(self) -> dict[str, int]:
        if self._bucket:
            prefix = f"{self._root}/"
            found = {key[len(prefix) :]: size for key, size, _ in self._bucket.objects(prefix)}
        else:
            found = {path.name: path.stat().st_size for path in Path(self._root).glob("events.*")}
        return {name: size for name, size in found.items() if _NAME.fullmatch(name)}


def _encoded(events: Iterable[Event]) -> bytes:
    writer = RecordWriter(data := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return data.getvalue()
