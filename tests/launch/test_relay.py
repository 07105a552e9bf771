"""The mailbox between Ray's workers, its controller and the driver, without a cluster."""

import asyncio
import functools
import pickle
import subprocess
import sys

import pytest

from distsess.control import roster
from distsess.control.roster import (
    Arrival,
    Dismissal,
    Lost,
    OutOfRestarts,
    Report,
    Seating,
    Standing,
    Summons,
    Waiting,
)
from distsess.launch.messages import CommitNow, Interrupt
from distsess.launch.ray import mailbox
from distsess.launch.ray.relay import Berth, Recruit
from tests.support.outside import ROOT

WHOLE = Standing(1, 1, 1)


class Crew:
    """Members are named by their node, slot and life, as in `a0` and `a0'`."""

    def __init__(self, max_restarts=1, seconds_to_rest=30):
        self.box = mailbox.Mailbox(max_restarts, seconds_to_rest)

    async def start(self, *members, seated=True):
        await self.box.begin(len(members))
        await self.hire(*members)
        if seated:
            await self.arrive(*members)
            for member in members:
                await self.box.mail(member)
        return self.box

    async def hire(self, *members):
        await self.box.hire([Recruit(m, int(m[1]), m[0], (m[1],), f"actor {m}") for m in members])

    async def arrive(self, *members, **report):
        for member in members:
            await self.box.post(member, [Arrival(member[0], "door", Report(**report))])

    async def news(self):
        await self.box.wake()
        return [pickle.loads(message) for message in await self.box.collect()]


def story(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 30))

    return run


@pytest.fixture
def killed(monkeypatch):
    """Whoever is missed is dropped at once."""
    monkeypatch.setattr(roster, "SILENCE_SECONDS", -1)
    monkeypatch.setattr(mailbox.ray, "kill", (actors := []).append)
    return actors


async def waiting(call):
    task = asyncio.create_task(call)
    await asyncio.sleep(0.01)
    assert not task.done()
    return task


@story
async def test_readers_sleep_until_there_is_news_and_a_stop_reaches_a_replacement():
    box = await (crew := Crew()).start("a0", "b1", "b2")
    collected, mail = await waiting(box.collect()), await waiting(box.mail("b1"))
    await box.post("a0", [b"a", b"b"])
    await box.stop("SIGTERM")
    assert (await collected, await mail) == ([b"a", b"b"], [Interrupt("SIGTERM")])

    await box.lose("b2", "killed", preempted=False)
    await crew.hire("b2'")
    assert await box.mail("b2'") == [Interrupt("SIGTERM")]
    assert await box.berth("b2'", 2) == Berth(1, 2, ("1", "2"), is_late=True)


@story
async def test_one_who_is_dropped_is_killed_and_has_no_more_say(killed):
    box = await (crew := Crew()).start("a0", "b1")
    await crew.arrive("b1", standing=WHOLE, fewest=1, trouble="reset")
    await box.post("a0", [pickle.dumps("I was fenced off")])
    assert killed == ["actor a0"]
    assert await box.mail("a0") == [Dismissal()]
    assert await crew.news() == [Lost("it does not answer", "worker cut off", 0, "a")]


@story
async def test_a_notice_brings_a_commit_and_makes_the_loss_free_however_it_is_seen(killed):
    box = await (crew := Crew(max_restarts=0)).start("a0", "b1")
    mail = await waiting(box.mail("a0"))
    await box.drain({"another run's"})
    await asyncio.sleep(0.01)
    assert not mail.done()
    await box.drain({"the head"}, with_driver=True)
    assert await mail == [CommitNow()]
    await box.drain({"b"})
    assert await box.mail("a0") == [CommitNow()]
    await crew.arrive("a0", standing=WHOLE, fewest=1, trouble="reset")
    assert [news.cause for news in await crew.news()] == ["preempted"]


@story
async def test_ray_is_held_until_the_commit_has_landed_and_what_follows_is_no_loss():
    box = await (crew := Crew(max_restarts=0)).start("a0", "b1")
    rested = await waiting(box.rest())
    assert await box.mail("a0") == [Summons(1, to_rest=True)]
    await crew.arrive("a0", "b1", standing=WHOLE, is_saved=True)
    await rested
    await box.lose("a0", "ended by Ray", preempted=False)
    assert await crew.news() == [Waiting(2, 2)]


@story
async def test_ray_is_not_held_for_ever():
    box = await (crew := Crew(seconds_to_rest=0.01)).start("a0", "b1")
    await box.rest()
    assert await crew.news() == [Waiting(0, 2)]


@story
async def test_shards_in_a_range_stop_waiting_for_a_place_that_has_no_room():
    box = await (crew := Crew()).start("a0", "b1")
    await box.lose("b1", "killed", preempted=False)
    await crew.arrive("a0", trouble="reset")
    assert (await crew.news())[-1] == Waiting(1, 2)
    await box.expect(1)
    assert (await box.mail("a0"))[-1] == Seating(2, 0, ("a",), "door")


@pytest.mark.parametrize("seated", [True, False], ids=["training", "starting"])
@story
async def test_workers_that_are_lost_together_cost_one_restart(seated):
    box = await (crew := Crew(max_restarts=1)).start("a0", "a1", seated=seated)
    for member in ("a0", "a1"):
        await box.lose(member, "killed", preempted=False)
    kinds = [type(news) for news in await crew.news()]
    assert kinds == [Lost, Lost] + [Waiting] * seated
    await crew.start("a0'", "a1'", seated=False)
    await box.lose("a1'", "again", preempted=False)
    assert (await crew.news())[-1] == OutOfRestarts("again")


def test_what_the_session_and_rays_actors_load_stays_light():
    script = (
        "import sys, distsess.launch.messages, distsess.launch.ray.relay\n"
        "print({'torch', 'numpy', 'ray'} & sys.modules.keys())\n"
        "import distsess.launch.ray.mailbox\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"set()\nFalse\n"
