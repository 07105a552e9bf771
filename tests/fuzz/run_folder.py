"""A real run folder with one file damaged, as `status` and the start of a `train` read it.

A checksum stops all damage to a manifest, so some inputs are given a right one. That is an edit by
hand, and only the manifest's own parser is held to it.
"""

import hashlib
import io
import json
import shutil
from contextlib import redirect_stderr, redirect_stdout, suppress
from unittest.mock import patch

from distsess.cli.status import status
from distsess.store import lease
from distsess.store.folder import Folder
from distsess.store.launch_note import is_repeat, note_launch
from distsess.store.manifest import list_commits, read_manifest
from distsess.store.recovery import recover
from distsess.store.tracking_note import TrackingNote, write_tracking
from distsess.store.trains import encode_account, read_account
from tests.fuzz.trial import ROOT

_WORDS = """format_version files index name sha256 candidate centre current window validations
    released failure machine pid birth idle working unpaid unproven failed 1e999 NaN \\ud800"""


class RunFolder:
    is_tree = True
    words = tuple(word.encode() for word in _WORDS.split())

    def __init__(self, scratch):
        self._run = scratch / "run"
        intact = scratch / "intact"  # it is kept, since the corpus holds its id and checksums
        if not intact.exists():
            _make_run(self._run)
            self._run.rename(intact)
        shutil.rmtree(self._run, ignore_errors=True)
        self._folder = folder = Folder(str(shutil.copytree(intact, self._run)))
        self._stamps = list_commits(folder)
        self._manifests = [read_manifest(folder, stamp) for stamp in self._stamps]
        newest = self._manifests[0]
        self._files = [
            None,  # the newest manifest's body
            self._stamps[0].manifest,
            newest.snapshots["current"].index.name,
            newest.history[-1].name,
            folder.names("attempts")[-1],
            [name for name in folder.names("trains") if name.endswith(".json")][-1],
            *("lease.json", "tracking.json", "launch.json"),
        ]

    def seeds(self):
        seeds = [bytes([at]) + self._folder.read(n) for at, n in enumerate(self._files) if n]
        old = (ROOT / "tests/store/format-1/commits").iterdir()
        for path in (self._run / self._stamps[0].manifest, *old):
            body = json.loads(path.read_bytes())["manifest"]
            seeds.append(b"\0" + json.dumps(body, separators=(",", ":")).encode())
        return seeds

    def check(self, options, content):
        name = self._files[options % len(self._files)]
        if name is None:
            digest = hashlib.sha256(content).hexdigest().encode()
            content = b'{"sha256":"%s","manifest":%s}\n' % (digest, content)
        path = self._run / (name or self._stamps[0].manifest)
        intact = path.read_bytes()
        path.write_bytes(content)
        try:
            if name is None:
                assert all(read_manifest(self._folder, self._stamps[0]).snapshots.values())
            else:
                with patch.multiple(lease, SILENCE_SECONDS=0, _SECONDS_TO_FILL_A_CLAIM=0):
                    self._show_and_start()
        finally:
            path.write_bytes(intact)

    def _show_and_start(self):
        folder = self._folder
        manifest = recover(folder).manifest
        assert manifest in self._manifests, "no commit of the run holds this"
        printed = io.TextIOWrapper(io.BytesIO(), "utf-8", errors="backslashreplace")
        with redirect_stdout(printed), redirect_stderr(io.StringIO()):
            status(str(self._run))
            status(str(self._run), as_json=True)
        is_repeat(folder, {"job": "1"})
        if account := read_account(folder, manifest.run_id):
            account.close(manifest.state, manifest.status)
            account.resume("next", 2e9)
            encode_account(account)
        assert lease.refuse_if_held(folder) > self._stamps[0].attempt


def _make_run(run):
    """It has failed twice, the second time within a validation window."""
    import distsess as ds
    from tests.support.toy import train

    def fail(event):
        if isinstance(event, ds.Committed) and event.spent.updates == update:
            raise KeyError

    for update in (5, 20):  # noqa: B007
        with suppress(KeyError), redirect_stderr(io.StringIO()):
            train(run, callbacks=[fail])
    folder = Folder(str(run))
    run_id = recover(folder).manifest.run_id
    write_tracking(folder, TrackingNote(run_id, "sqlite:///mlflow.db", "abc", tags={"team": "a"}))
    note_launch(folder, {"job": "0"})
