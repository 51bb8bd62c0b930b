"""Runs a user's tools where they belong, each call within its own time limit.

As in TRL, async code runs on an event loop in a thread of its own, and other code by default in the
main thread, one call after another.
"""

from __future__ import annotations

import asyncio
import ctypes
import functools
import inspect
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any

from ftune_user_code import is_async

PULSE = 0.25  # Seconds between signs of life; well within ftune's period of grace.


class TimedOut(BaseException):
    """Not an Exception, which the tool itself might catch."""


class RaisedError(Exception):
    """Carries whatever a user's code raised, since asyncio acts on SystemExit and its like."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


@dataclass
class Call:
    seconds: float  # Its limit.
    has_state: bool
    show_life: Callable[[], None]
    held: float = 0  # For how long it has held the loop.
    is_late: bool = False
    is_over: bool = False


# Tasks inherit it, so the work of those that a call starts is that call's too.
CALL: ContextVar[Call | None] = ContextVar("call", default=None)


class Loop(asyncio.SelectorEventLoop):
    """Knows for how long each call has kept the others from running."""

    held = 0.0  # By all calls.
    last_pulse = 0.0

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *arguments: Any, context: Context | None = None
    ) -> asyncio.Handle:
        return super().call_soon(self.run_timed, callback, arguments, context=context)

    def run_timed(self, callback: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        start = time.monotonic()
        callback(*arguments)
        call, now = CALL.get(), time.monotonic()
        if call is None or call.is_over:
            return
        call.held += now - start
        self.held += now - start
        if not call.is_late and now > self.last_pulse + PULSE:
            self.last_pulse = now
            call.show_life()

    def time_for(self, call: Call) -> float:
        """A clock that stands while another call holds the loop."""
        return time.monotonic() - (self.held - call.held)


class Runner:
    """Its coroutines are for `loop`, and raise RaisedError. Only a `call` has a time limit."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.loop = Loop()
        self.for_main: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    async def call(self, work: Callable[[], Any], call: Call) -> Any:
        CALL.set(call)
        try:
            return await self.run(work, call)
        finally:
            call.is_over = True

    async def run(self, work: Callable[[], Any], call: Call | None = None) -> Any:
        if is_async(work):
            return await self.limit(guard(work), call)
        done: Future[Any] = Future()
        done.set_running_or_notify_cancel()
        if self.threads > 1:
            value = await self.run_in_thread(done, work, call)
        else:
            self.for_main.put(functools.partial(settle, done, work, call.seconds if call else None))
            value = await asyncio.wrap_future(done)
        if inspect.isawaitable(value):  # A decorator hid that it is async.
            return await self.limit(guard(lambda: value), call)
        return value

    async def run_in_thread(
        self, done: Future[Any], work: Callable[[], Any], call: Call | None
    ) -> Any:
        thread = threading.Thread(target=settle, args=(done, work, None), daemon=True)
        thread.start()
        try:
            return await self.limit(asyncio.wrap_future(done), call)
        finally:
            if call and call.is_late and thread.is_alive():
                # It is raised before the thread's next line of Python.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimedOut)
                )
                while call.has_state and thread.is_alive():
                    await asyncio.sleep(0.01)

    async def limit(self, awaitable: Any, call: Call | None) -> Any:
        if call is None:
            return await awaitable
        task = asyncio.ensure_future(awaitable)
        end = self.loop.time_for(call) + call.seconds
        while not task.done() and (left := end - self.loop.time_for(call)) > 0:
            await asyncio.wait([task], timeout=left)
        if task.done():
            return task.result()
        call.is_late = True
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        raise RaisedError(TimedOut())


async def guard(work: Callable[[], Any]) -> Any:
    try:
        return await work()
    except (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        raise RaisedError(error) from None


def settle(done: Future[Any], work: Callable[[], Any], alarm: float | None) -> None:
    def interrupt(*_: object) -> None:
        raise TimedOut

    try:
        try:
            if alarm:
                signal.signal(signal.SIGALRM, interrupt)
                signal.setitimer(signal.ITIMER_REAL, min(alarm, 1e8))
            value = work()
        finally:
            if alarm:
                signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException as error:
        done.set_exception(RaisedError(error))
    else:
        done.set_result(value)
