"""The fixed tree's exchange, on real processes, against a plain recursive sum."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from datetime import timedelta
from itertools import product

import psutil
import pytest
import torch
import torch.distributed as dist

from distsess.engine import adders, chutes, tree
from distsess.engine.group import Group
from distsess.engine.transport import LostPeerError, use_interface_of
from distsess.feed.cut import share
from tests.support.traffic import bytes_sent

pytestmark = pytest.mark.slow

TIMEOUT = 30
KINDS = {
    "float32": [torch.float32] * 3,
    "mixed": [torch.bfloat16, torch.float16, torch.float32, torch.float64],
    "complex": [torch.float32, torch.complex64, torch.complex64],
}


def on_ranks(size, work, meeting, *arguments):
    """What `work(group, *arguments)` returned on each rank that lived."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    for rank in range(size):
        call = (theirs, str(meeting), rank, size, work, *arguments)
        context.Process(target=member, args=call, daemon=True).start()
    theirs.close()
    answers = []
    with suppress(EOFError):
        while True:
            answers.append(ours.recv())
    return answers


def member(answers, meeting, rank, size, work, *arguments):
    torch.set_num_threads(1)
    use_interface_of("127.0.0.1")
    group = Group()
    group.join(dist.FileStore(meeting, size), rank, size, False, timedelta(seconds=TIMEOUT))
    answers.send(work(group, *arguments))
    os._exit(0)


def leaf(index, kinds, length):
    """Of many magnitudes, so that the order shows, and with every special value."""
    draws = torch.Generator().manual_seed(index)
    pieces = []
    for place, kind in enumerate(kinds):
        wide = torch.complex128 if kind.is_complex else torch.float64
        piece = torch.randn(length + place, dtype=wide, generator=draws) * 3.0 ** (index % 5)
        numbers = torch.view_as_real(piece).view(-1) if kind.is_complex else piece
        numbers[::7] = -0.0
        if length > 20:
            numbers[1 + index], numbers[-1 - index % 3] = torch.nan, torch.inf
        pieces.append(piece.to(kind))
    if index % 4 == 3:
        pieces[0].zero_()  # as an unused parameter's is, which turns -0.0 into 0.0
    return pieces


def plain_sum(leaves):
    if len(leaves) == 1:
        return leaves[0]
    half = 1 << (len(leaves) - 1).bit_length() - 1
    return plain_sum(leaves[:half]) + plain_sum(leaves[half:])


def exchange(group, leaves, kinds, length):
    held = [index for index in range(leaves) if index * group.size // leaves == group.rank]
    shares = [tree.subtrees(share(leaves, rank, group.size)) for rank in range(group.size)]
    first = torch.cat(leaf(next(iter(held), 0), kinds, length))
    mine, before = tree.Tree(torch.empty_like(first)), first.clone()
    for index in held if len(held) > 1 else ():
        mine.push_leaf(index, leaf(index, kinds, length))
    adder = adders.Slices(group)
    adder.start(mine.home, mine.nodes or [first], shares)
    adder.finish()
    assert same_bits(first, before)
    return mine.home


def same_bits(one, other):
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def is_exact(group, leaves, kind, length):
    expected = plain_sum([torch.cat(leaf(index, KINDS[kind], length)) for index in range(leaves)])
    return same_bits(exchange(group, leaves, KINDS[kind], length), expected)


def faults_and_traffic(everyone):
    shared = [each for each in psutil.Process().memory_maps() if "memfd:distsess" in each.path]
    assert 0 < sum(each.size for each in shared) <= 2 * chutes.MOST_BYTES  # for `ulimit -v`
    traffic = []
    for group in (Group(everyone._peers), everyone):  # only a group that has joined has chutes
        before = bytes_sent()
        total = exchange(group, 8, KINDS["float32"], 100_000)
        traffic.append((bytes_sent() - before) / total.nbytes)
    cases = [(13, "mixed", 70_000), (5, "complex", 70_000), (8, "float32", 100_000)]
    faults = [case for case in cases if not is_exact(everyone, *case)]
    for chute in (*everyone._chutes.incoming.values(), *everyone._chutes.outgoing.values()):
        chute._memory = chute._memory[:200_000]
    faults += [("full", case) for case in cases if not is_exact(everyone, *case)]
    for ranks in ([0], [1, 2], [3, 4, 5, 6, 7], [0, 1, 2]):
        peers = dist.new_group(ranks)
        if everyone.rank not in ranks:
            continue
        # Fewer numbers than ranks, several rounds, and rounds of parcels that need a seal.
        cases = [(*case, 1, 2**22) for case in product((1, 4), KINDS)]
        cases += [(*case, 300, 2**10) for case in product((1, 2, 3, 7, 8, 13), KINDS)]
        for *case, adders._SLICE_BYTES in [*cases, (4, "float32", 70_000, 2**17)]:
            faults += [] if is_exact(Group(peers), *case) else [(len(ranks), *case)]
    everyone.add_up(torch.zeros(1))
    return faults, traffic


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counts of bytes")
def test_any_deal_gives_the_trees_bits_for_an_all_reduces_traffic(tmp_path):
    faults, traffic = zip(*on_ranks(8, faults_and_traffic, tmp_path / "meeting"), strict=True)
    assert faults == ([],) * 8
    assert traffic == ([pytest.approx(2 * 7 / 8, abs=0.02), pytest.approx(0, abs=0.02)],) * 8


def seconds_to_notice(group, dying):
    """Rank 0 sends more than a socket holds, and one of the two dies as it flows."""
    post, parcel = group.post(), torch.full((2**24,), 1.0 - group.rank)
    dispatch = post.start([], [(0, parcel)]) if group.rank == 1 else None
    group.add_up(torch.zeros(1))
    dispatch = dispatch or post.start([(1, parcel)], [])
    while group.rank == dying:
        if parcel[0]:
            os._exit(0)
    began = time.monotonic()
    with pytest.raises(LostPeerError):
        dispatch.wait()
        post.finish()
    return time.monotonic() - began


@pytest.mark.parametrize("dying", [0, 1])
def test_a_death_in_mid_transfer_is_noticed_long_before_the_timeout(tmp_path, dying):
    (seconds,) = on_ranks(2, seconds_to_notice, tmp_path / "meeting", dying)
    assert seconds < TIMEOUT / 3


def seconds_to_notice_small_parcels(group):
    """Rank 1 stands still until rank 0's socket is full, most likely with part of a parcel."""
    post, parcels = group.post(), torch.ones(500, 15_000)
    awaited = [post.start([], [(0, parcel)]) for parcel in parcels if group.rank == 1]
    receiver = group.each_ranks(os.getpid())[1]
    if group.rank == 0:
        while psutil.Process(receiver).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        _under_way = [post.start([(1, parcel)], []) for parcel in parcels]
        os.kill(receiver, signal.SIGCONT)
        os._exit(0)
    os.kill(receiver, signal.SIGSTOP)
    began = time.monotonic()
    with pytest.raises(LostPeerError):
        for dispatch in awaited:
            dispatch.wait()
    return time.monotonic() - began


def test_so_is_a_death_amid_many_small_parcels(tmp_path):
    (seconds,) = on_ranks(2, seconds_to_notice_small_parcels, tmp_path / "meeting")
    assert seconds < TIMEOUT / 3
