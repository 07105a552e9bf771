"""A proxy before the real S3 server refuses, throttles, cuts and delays each kind of request."""

import itertools
import os
import random
import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

import distsess as ds
from distsess import files, s3
from distsess.store import lease
from distsess.store.folder import Folder, StorageError
from distsess.store.record import read_run
from distsess.store.recovery import recover
from tests.support.racing import race_for
from tests.support.s3 import THROTTLE, Cut, Delay, Refuse
from tests.support.toy import Toy, essence, settings

pytestmark = pytest.mark.cluster
SHORT = {
    "validation": {"every": "2 updates", "readings": 1, "patience": None},
    "checkpoint": {"every": None},
}
KINDS = [
    "ListObjects",
    "HeadObject",
    "GetObject",
    "PutObject",
    "CreateMultipartUpload",
    "UploadPart",
    "CompleteMultipartUpload",
    "CopyObject",
    "UploadPartCopy",
    "DeleteObject",
]
FAULTS = [Refuse(), THROTTLE, Cut("request"), Cut("answer"), Cut("end"), Delay(0.6)]
MEGABYTE = 2**20


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(s3, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(s3, "PART_BYTES", 12_000)  # a snapshot of the toy then goes in parts


@pytest.fixture
def run(proxy):
    return proxy.uri(f"bucket/{uuid.uuid4().hex}")


def start(run, updates, fresh=False):
    config = settings(run, stop={"max_updates": updates}, **SHORT)
    return essence(ds.TrainingSession(config, Toy()).train(fresh=fresh))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return {updates: start(tmp_path_factory.mktemp("run"), updates) for updates in (2, 4)}


def set_aside_in(run):
    """The results of the runs under old/ that have a manifest, with every file checked."""
    folder = Folder(run)
    places = {name.partition("/commits/")[0] for name in folder.names("old") if "/commits/" in name}
    olds = [folder.sibling(f"{folder.place}/{place}") for place in sorted(places)]
    return [essence(read_run(old, verify=("current", "candidate")).result) for old in olds]


def test_passing_faults_change_nothing(proxy, run, unbroken, monkeypatch):
    """Every request fails once, each kind in each way in turn. A delay outlasts the client."""

    def fault(request):
        if next(turns[request.kind, request.key]) % 2:
            return None
        dealt.add((request.kind, way := next(ways[request.kind])))
        return way

    monkeypatch.setattr(s3, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(s3, "BRIEF_SECONDS", 20)
    turns, dealt, fresh_starts = defaultdict(itertools.count), set(), 0
    ways = {kind: itertools.chain(FAULTS, itertools.cycle(FAULTS[:-1])) for kind in KINDS}
    proxy.fault = fault
    assert start(run, 2) == unbroken[2]
    while dealt != set(itertools.product(KINDS, FAULTS)):
        assert start(run, 4) == unbroken[4]
        assert start(run, 2, fresh=True) == unbroken[2]
        fresh_starts += 1
    proxy.fault = lambda request: None
    assert set_aside_in(run) == [unbroken[4]] * fresh_starts


@pytest.mark.parametrize("fault", [Refuse(403, "QuotaExceeded"), Cut("answer")], ids=["no", "cut"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_lasting_fault_loses_no_commit(proxy, run, unbroken, kind, fault, monkeypatch):
    """It begins with the resumed run's first snapshot, or else with the first copy of `--fresh`."""

    def lasting(request):
        if "update4" in request.key or "Copy" in request.kind:
            begun.set()
        if begun.is_set() and request.kind == kind:
            dealt.append(request)
            return fault
        return None

    start(run, 2)
    begun, dealt, reached = threading.Event(), [], 2
    with monkeypatch.context() as patch, suppress(ds.RunError, ds.InputError):
        patch.setattr(s3, "OUTAGE_SECONDS", 0)
        patch.setattr(s3, "BRIEF_SECONDS", 0)
        proxy.fault = lasting
        reached = start(run, 4).spent.updates
        start(run, 2, fresh=True)
    proxy.fault = lambda request: None
    assert dealt
    if Folder(run).holds("moving"):
        assert start(run, 2) == unbroken[2]
    if unbroken[4] not in set_aside_in(run):
        last = recover(Folder(run))
        assert last.manifest.state.spent.updates >= reached and not last.losses
        assert all("cut short" in problem for problem in last.problems)
    assert start(run, 4) == unbroken[4]


@pytest.mark.parametrize(
    "answer", [Refuse(403, "QuotaExceeded"), Refuse(200, "")], ids=["no", "lie"]
)
def test_a_snapshot_that_is_not_stored_fails_the_run_and_deletes_nothing(
    proxy, run, unbroken, answer, monkeypatch
):
    monkeypatch.setattr(s3, "OUTAGE_SECONDS", 0)
    monkeypatch.setattr(s3, "PART_BYTES", MEGABYTE)
    start(run, 2)
    before = Folder(run).names("snapshots")
    proxy.fault = lambda r: answer if r.kind == "PutObject" and r.key.endswith(".h5") else None
    with pytest.raises(ds.RunError, match="The last commit is whole"):
        start(run, 4)
    proxy.fault = lambda request: None
    assert (Folder(run).names("snapshots"), read_run(run).result.state) == (before, "failed")
    assert start(run, 4) == unbroken[4]


def test_a_long_upload_repeats_only_the_part_that_failed(proxy, run, monkeypatch):
    """The fault comes when the upload has lasted longer than an outage may."""

    def fault(request):
        if request.kind == "UploadPart":
            return next(faults, None)
        return None

    monkeypatch.setattr(s3, "PART_BYTES", 5 * MEGABYTE)
    monkeypatch.setattr(s3, "PARALLEL_PARTS", 1)
    monkeypatch.setattr(s3, "OUTAGE_SECONDS", 1.0)
    faults, proxy.fault = iter([Delay(1.2), None, THROTTLE, THROTTLE]), fault
    data = os.urandom(15 * MEGABYTE)
    Folder(run, patient=True).write("big", data)
    assert Counter(request.kind for request in proxy.log)["UploadPart"] == 3 + 2
    assert Folder(run).read("big") == data


def test_a_download_asks_for_its_ranges_together_and_each_once(proxy, run, monkeypatch):
    def together(request):
        if request.kind == "GetObject":
            with suppress(threading.BrokenBarrierError):
                meeting.wait(5)

    folder, data, meeting = Folder(run), os.urandom(4 * MEGABYTE), threading.Barrier(4)
    folder.write("big", data)
    monkeypatch.setattr(s3, "PART_BYTES", MEGABYTE)
    proxy.fault = together
    with folder.fetched("big") as path:
        assert path.read_bytes() == data
    assert not meeting.broken
    assert [r.answered for r in proxy.log if r.kind == "GetObject"] == [MEGABYTE] * 4


def test_fresh_copies_a_file_that_is_too_large_for_one_request(proxy, run, unbroken, monkeypatch):
    """AWS's limit is 5 GB for a copy and for a part; here it is 6 MB."""

    def limit(request):
        first, _, last = request.headers.get("x-amz-copy-source-range", "=0-0").partition("-")
        whole = request.kind == "CopyObject" and request.key.endswith(name)
        too_large = whole or int(last) - int(first.partition("=")[2]) > 6 * MEGABYTE
        return Refuse(400, "InvalidRequest") if too_large else None

    monkeypatch.setattr(s3, "PART_BYTES", 5 * MEGABYTE)
    start(run, 2)
    folder, name, data = Folder(run), "update9-0001-000001.h5", os.urandom(12 * MEGABYTE)
    folder.write(f"snapshots/{name}", data)
    proxy.fault = limit
    assert start(run, 4, fresh=True) == unbroken[4]
    assert [folder.read(each) for each in folder.names() if each.endswith(name)] == [data]


def test_a_role_may_be_limited_to_a_prefix(proxy, server, unbroken):
    """As on AWS, it is also refused where another would be told that an object does not exist."""

    def role(request):
        reads = request.kind in ("GetObject", "HeadObject")
        missing = reads and not server.files.get_file_info(f"bucket/{request.key}").is_file
        return Refuse() if missing or not request.key.startswith("team/run/") else None

    proxy.fault, run = role, proxy.uri("bucket/team/run")
    start(run, 2)
    assert start(run, 4) == unbroken[4]
    assert start(run, 2, fresh=True) == unbroken[2]
    with pytest.raises(ds.InputError, match=r"cannot reach s3://bucket/other.*AccessDenied"):
        start(proxy.uri("bucket/other"), 2)


def test_a_refusal_to_read_is_never_taken_for_a_missing_file(proxy, run, monkeypatch):
    monkeypatch.setattr(s3, "BRIEF_SECONDS", 0)
    Folder(run).write("file", b"data")
    proxy.fault = lambda request: None if request.kind == "ListObjects" else Refuse()
    with pytest.raises(StorageError, match="AccessDenied"):
        Folder(run).read("file")
    proxy.fault = lambda request: THROTTLE
    with pytest.raises(ds.InputError, match="cannot be read"):
        files.is_file(run.replace("?", "/file?"))


def test_retries_draw_nothing_from_the_tasks_generator(proxy, run):
    faults, folder, before = iter([THROTTLE, None] * 9), Folder(run), random.getstate()
    proxy.fault = lambda request: next(faults, None)
    folder.write("file", bytes(50_000))
    with folder.fetched("file") as path:
        assert path.exists() and random.getstate() == before


def test_of_simultaneous_starts_exactly_one_gets_the_folder(proxy, run):
    """The claims are held back until all have seen the folder free."""

    def together(request):
        if request.kind == "PutObject" and request.key.endswith(next_claim):
            meeting.wait(30)

    meeting, proxy.fault = threading.Barrier(3), together
    for number in range(1, 10, 2):
        next_claim = f"attempts/{number:08d}"
        assert race_for(run, starts=3) == 1


def test_the_lease_costs_a_request_a_second_and_a_write_in_ten(proxy, run, monkeypatch):
    speed_up = 10
    for name in ("BEAT_SECONDS", "POLL_SECONDS"):
        monkeypatch.setattr(lease, name, getattr(lease, name) / speed_up)
    held = lease.Lease(Folder(run), on_stop=print)
    proxy.log.clear()
    began = time.monotonic()
    time.sleep(3.5)
    kinds, seconds = [request.kind for request in proxy.log], time.monotonic() - began
    assert lease.read_holder(Folder(run)).beat >= 1
    assert 0 <= Folder(run).age("lease.json") < 10
    held.release()
    assert len(kinds) <= seconds * speed_up
    assert kinds.count("PutObject") <= seconds * speed_up / 10
