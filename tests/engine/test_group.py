"""`Group` needs no default process group, and names a lost peer by type."""

import multiprocessing
import os
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import distsess as ds
from distsess.engine.group import Group
from distsess.engine.memory import empty
from distsess.engine.transport import LostPeerError, naming_lost_peers, use_interface_of
from distsess.errors import one_line
from tests.engine import kinds
from tests.engine.test_any_task import assert_trained_as_by_a_plain_loop, go

pytestmark = pytest.mark.slow


class Unpicklable:
    def __reduce__(self):
        raise RuntimeError("my own fault")


def failure(call):
    try:
        call()
    except Exception as error:
        return type(error)
    return None


def member(meeting, world_rank, answers):
    """The group is the world's ranks 1 and 2, and rank 0 leaves at once."""
    use_interface_of("127.0.0.1")
    store, wait = dist.FileStore(meeting, 3), timedelta(seconds=20)
    dist.init_process_group("gloo", store=store, rank=world_rank, world_size=3, timeout=wait)
    peers = dist.new_group([1, 2], timeout=wait)
    if world_rank == 0:
        os._exit(0)
    group = Group(peers)
    rank, other = group.rank, 1 - group.rank
    mine = torch.tensor([rank + 1.0])
    group.start_adding_up(begun := mine.clone())()
    group.scatter_sum(scattered := torch.empty(1), mine * torch.tensor([[10], [100]]))
    found = {
        "broadcast": [group.broadcast(str(rank) * n, source=1) for n in (1, 8173, 8174, 50000)],
        "gather": group.gather(rank),
        "sum": group.add_up(mine.clone()).item(),
        "trade": group.trade({other: mine}, {other: mine})[0].item(),
        "scatter": scattered.item(),
        "begun": begun.item(),
        "own fault": failure(lambda: group.gather(Unpicklable())),
    }
    if rank == 1:
        os._exit(0)
    calls = [lambda: group.broadcast(None, source=1), lambda: group.gather(0)]
    calls += [lambda: group.start_adding_up(mine)()]
    calls += [lambda: group.add_up(mine), lambda: group.trade({}, {other: mine})]
    answers.send(found | {"after the death": set(map(failure, calls))})
    os._exit(0)


def test_collectives_stay_within_the_group_and_a_death_has_a_type(tmp_path):
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    for rank in range(3):
        arguments = (str(tmp_path / "meeting"), rank, theirs)
        context.Process(target=member, args=arguments, daemon=True).start()
    theirs.close()
    assert ours.recv() == {
        "broadcast": ["1" * n for n in (1, 8173, 8174, 50000)],
        "gather": [0, 1],
        "sum": 3,
        "trade": 2,
        "scatter": 30,
        "begun": 3,
        "own fault": RuntimeError,
        "after the death": {LostPeerError},
    }


@pytest.mark.parametrize(
    ("code", "cause", "kind"),
    [
        ("ncclRemoteError", "socketProgress: Connection closed by remote peer", LostPeerError),
        ("ncclSystemError", "socketStartConnect: Connect to 10.0.0.2 failed", LostPeerError),
        ("ncclSystemError", "Error while creating shared memory segment /dev/shm/a", ds.RunError),
        ("ncclInvalidUsage", "Duplicate GPU detected : rank 1 and rank 0", ds.RunError),
        ("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'", ds.RunError),
        ("ncclRemoteError", "", LostPeerError),
    ],
)
def test_an_error_of_nccl_leads_with_its_cause_and_may_be_no_lost_peer(code, cause, kind):
    """The type is torch's, and the text is laid out as its C10D_NCCL_CHECK does."""
    head = "NCCL error in: NCCLUtils.cpp:77, some error, NCCL version 2.26.2"
    with pytest.raises(RuntimeError) as caught, naming_lost_peers(), naming_lost_peers():
        raise dist.DistBackendError(f"{head}\n{code}: Some advice.\nLast error:\n{cause}")
    assert caught.type is kind
    assert one_line(caught.value).endswith(cause or head)
    assert str(caught.value).count(code) == 1


class Unreachable(kinds.Base):
    def measure(self, model, batch):
        if dist.is_initialized():
            raise dist.DistBackendError("NCCL error\nncclSystemError\nLast error:\nNo route")
        return super().measure(model, batch)


def test_workers_that_lose_each_other_say_why(tmp_path):
    with pytest.raises(ds.RunError, match=r"lost each other: NCCL: No route$"):
        go(tmp_path, Unreachable(), workers=2)


class Talkative(kinds.Base):
    def measure(self, model, batch):
        if dist.is_initialized():
            dist.all_reduce(ranks := torch.tensor(dist.get_rank() + 1))
            assert ranks == 3 and os.environ["LOCAL_RANK"] == str(dist.get_rank())
        return super().measure(model, batch) | {"ranks": ds.Sum(dist.is_initialized(), 1)}


def test_a_task_may_use_the_default_group(tmp_path):
    def check(event):
        assert not isinstance(event, ds.Trained) or event.metrics["ranks"] == 1

    go(tmp_path, Talkative(), workers=2, callbacks=[check])
    assert_trained_as_by_a_plain_loop(tmp_path, Talkative)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("columns", [0, 5, 2**20 + 1])
def test_an_exchanges_buffer_is_laid_out_as_torchs_own(dtype, columns):
    ours = empty((3, columns), dtype, torch.device("cpu"))
    theirs = torch.empty(3, columns, dtype=dtype)
    assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), dtype)
    assert ours.data_ptr() % 64 == 0  # vectorised sums may round by the alignment


def test_peers_have_time_to_hear_of_a_loss_before_nccl_is_aborted(monkeypatch):
    group, order = Group(), []
    monkeypatch.setattr("time.sleep", lambda seconds: order.append(("wait", bool(group.is_cut))))
    for end in (group.cut, group.leave):
        group._over_nccl = [SimpleNamespace(abort=lambda: order.append("abort"))]
        end()
    assert order == [("wait", True), "abort", "abort"]
