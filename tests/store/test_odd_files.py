"""Damage that leaves a file as JSON, in those files of a run folder that have no checksum."""

import hashlib
import json
from pathlib import Path

import pytest

import distsess as ds
from distsess.control.account import Account
from distsess.store.folder import Folder
from distsess.store.launch_note import is_repeat
from distsess.store.lease import read_holder, refuse_if_held
from distsess.store.manifest import DamageError, Stamp, read_manifest
from distsess.store.tracking_note import TrackingNote, is_copy, read_tracking
from distsess.store.trains import account_name, encode_account, read_account

DEEP = b"[" * 5000


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path))


def write(folder, name, value):
    path = Path(folder.display(name))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"idle"', b'"idld"'),
        (b'"unpaid":0', b'"unpaid":1'),
        (b'"unproven":0', b'"unproven":-1'),
        (b"1800000000.0", b"180000000000000"),
        (b'"wall":0.0', b'"wall":NaN'),
        (b'"settled":0.0', b'"settled":1.0'),
        (b'"working":0.0', b'"working":-1.0'),
    ],
)
def test_an_account_that_cannot_be_true_gives_way_to_the_one_before(folder, old, new):
    for attempt, session in enumerate(("earlier", "later"), 1):
        write(folder, account_name(attempt), text := encode_account(Account("id", session, 1.8e9)))
    assert read_account(folder, "id").session == "later"
    write(folder, account_name(2), text.replace(old, new))
    assert read_account(folder, "id").session == "earlier"


@pytest.mark.parametrize("change", [{"pid": -7}, {"pid": 0.7}, {"machine": 1}, {"failure": [1]}])
def test_a_lease_with_an_impossible_value_holds_nothing(folder, change):
    holder = {"session": "a", "machine": "m", "pid": 7, "failure": "caf\udce9 is missing"}
    write(folder, "lease.json", holder)
    assert read_holder(folder).failure == holder["failure"]
    write(folder, "lease.json", holder | change)
    assert (read_holder(folder), refuse_if_held(folder)) == (None, 1)


def test_notes_of_the_wrong_shape_say_nothing(folder):
    for name in ("lease.json", "tracking.json", "launch.json", "attempts/\u00b2"):
        write(folder, name, DEEP)
    assert not (read_holder(folder) or read_tracking(folder, "id") or is_repeat(folder, {"a": "1"}))
    for change in ({"senders": 1}, {"sendera": ["a"]}):
        write(folder, "tracking.json", {"run_id": "id", "uri": "u"} | change)
        assert read_tracking(folder, "id") is None
    for place in ("/a\0b", "~no such user/run"):
        assert not is_copy(folder, TrackingNote("id", "u", place=place))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "Expecting property name"),
        (b"{}", "'format_version' is missing"),
        (b'{"format_version":"2"}', "not supported"),
        (b'{"format_version":1,"snapshots":[]}', "no attribute"),
        (b'{"format_version":2}', "run_id: Field required"),
        pytest.param(DEEP, "recursion", id="deep"),
    ],
)
def test_an_edited_manifest_is_refused_and_not_taken_for_damage(folder, body, message):
    digest, stamp = hashlib.sha256(body).hexdigest().encode(), Stamp(1, 1)
    write(folder, stamp.manifest, b'{"sha256":"%s","manifest":%s}\n' % (digest, body))
    with pytest.raises(ds.RunError, match=f"000001.json .* is no manifest: .*{message}") as refusal:
        read_manifest(folder, stamp)
    assert not isinstance(refusal.value, DamageError)
