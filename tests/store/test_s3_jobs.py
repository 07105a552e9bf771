"""An outage of S3 as a RayJob starts has the exit status of bad input, and must not stop it."""

import pytest

from distsess import files, s3
from distsess.deploy import supervisor
from distsess.errors import InputError
from distsess.store.folder import Folder
from tests.deploy.jobs import config
from tests.support.s3 import THROTTLE, Cut, Refuse

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(
    ("outage_of", "fault", "lasts", "statuses", "is_stopped"),
    [
        ("run_dir", THROTTLE, True, [2], False),
        ("data", Cut("request"), True, [2], False),
        ("run_dir", Cut("request"), False, [2, 0], False),
        ("run_dir", Refuse(400, "InvalidToken"), True, [2, 2], True),
    ],
)
def test_only_a_store_that_answers_can_stop_a_job(
    server, proxy, monkeypatch, outage_of, fault, lasts, statuses, is_stopped
):
    run_dir = (proxy if outage_of == "run_dir" else server).uri("bucket/job")
    data, seen = (proxy if outage_of == "data" else server).uri("bucket/ready"), []

    def train(text):
        try:
            Folder(run_dir).check_usable()
            files.local_copy(data)
            seen.append(0)
        except InputError:
            seen.append(2)
        if not lasts:
            proxy.fault = lambda request: None
        return seen[-1], False

    proxy.fault = lambda request: fault
    for name in ("BRIEF_SECONDS", "OUTAGE_SECONDS", "FIRST_PAUSE"):
        monkeypatch.setattr(s3, name, 0)
    monkeypatch.setattr(supervisor, "cpus_by_node", lambda: {"node": 1})
    monkeypatch.setattr(supervisor, "_train", train)
    status, why = supervisor.supervise(config(run_dir=run_dir, task={"train": [data]}), "")
    assert (seen, status, bool(why)) == (statuses, statuses[-1], is_stopped)
