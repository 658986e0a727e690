"""The name that the watchdog gives to what a rank waits in."""

import asyncio
import functools
import sys
import threading
from types import SimpleNamespace

from grpo_launch.protocol.heartbeat import Heartbeat
from grpo_launch.run.supervise.hang import culprit
from grpo_launch.worker.users_calls import awaited_by


class Browser:
    def reset(self, trainer):
        return awaited_by(trainer, sys._getframe())

    def click(self, trainer):
        return self.reset(trainer)


def test_a_tool_is_named_through_its_decorator_and_only_while_it_runs():
    @functools.cache
    def search():
        return awaited_by(trainer, sys._getframe())

    trainer = SimpleNamespace(tools=[search])
    assert awaited_by(trainer, sys._getframe()) is None
    heartbeat = Heartbeat(1, 0, "generate", waits_in=search())
    assert culprit([heartbeat], {}).startswith("rank 0 is stuck in the tool search, in phase generate")


def test_an_environment_is_named_with_the_method_that_trl_called():
    browser = Browser()
    trainer = SimpleNamespace(tools=[browser.click], environments=[browser])
    assert browser.reset(trainer) == "the environment's Browser.reset"
    assert browser.click(trainer) == "the environment's Browser.click"


def test_an_async_tool_is_named_although_it_is_on_no_stack():
    loop, has_begun, may_end = asyncio.new_event_loop(), threading.Event(), asyncio.Event()

    async def fetch():
        has_begun.set()
        await may_end.wait()

    thread = threading.Thread(target=loop.run_until_complete, args=(fetch(),), daemon=True)
    thread.start()
    has_begun.wait()
    name = awaited_by(SimpleNamespace(tools=[fetch], async_loop=loop), sys._getframe())
    loop.call_soon_threadsafe(may_end.set)
    thread.join()
    loop.close()
    assert name == "the tool fetch"
