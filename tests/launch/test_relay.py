"""The mailbox between Ray's workers and their driver, without Ray."""

import asyncio
import subprocess
import sys

from distsess.launch.ray.relay import Mailbox, Orders
from tests.support.outside import ROOT


async def waiting(call):
    task = asyncio.create_task(call)
    await asyncio.sleep(0.01)
    assert not task.done()
    return task


def test_readers_sleep_until_there_is_news_and_miss_none():
    async def story():
        mailbox = Mailbox()
        collected = await waiting(mailbox.collect())
        await mailbox.post([b"a"])
        await mailbox.post([b"b"])
        assert await collected == [b"a", b"b"]
        await waiting(mailbox.collect())

        heard = await waiting(mailbox.orders(await mailbox.order()))
        await mailbox.order(commits=1)
        assert await heard == Orders(commits=1)
        dead_ranks = await waiting(mailbox.orders(Orders(commits=1)))
        assert await mailbox.order() == await dead_ranks == Orders(commits=1)
        await mailbox.order("SIGTERM")
        await mailbox.order(commits=1)
        assert await mailbox.orders(Orders(commits=1)) == Orders("SIGTERM", 2)

    asyncio.run(asyncio.wait_for(story(), 30))


def test_what_rays_actors_load_stays_light():
    modules = "distsess.launch.messages, distsess.launch.ray.relay"
    script = f"import sys, {modules}; print({{'torch', 'numpy', 'ray'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"set()\n"
