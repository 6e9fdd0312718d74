"""Ways to stop a caller at an exact point: cancel it, press Ctrl-C, or let it run no further."""

import asyncio
import sys
from collections.abc import Coroutine
from contextlib import contextmanager

from kvscrub.plugin.engine import pause
from kvscrub.plugin.frontend import reset
from tests.engines.server import PATIENCE_SECONDS


class _Watched(Coroutine):
    """Calls `on_await` each time that a task's coroutine is suspended."""

    def __init__(self, coroutine, on_await):
        self._coroutine, self._on_await = coroutine, on_await

    def send(self, value):
        awaited = self._coroutine.send(value)
        self._on_await()
        return awaited

    def throw(self, *error):
        awaited = self._coroutine.throw(*error)
        self._on_await()
        return awaited

    def __await__(self):
        raise NotImplementedError


async def cancel_at(point, coroutine, all_tasks):
    """Cancel at the `point`th await of the caller or its tasks. Return whether it got that far."""
    loop, spared, tasks, awaits = asyncio.get_running_loop(), asyncio.current_task(), [], []

    def on_await():
        awaits.append(None)
        if len(awaits) == point:
            for task in asyncio.all_tasks() - {spared} if all_tasks else tasks[:1]:
                task.cancel()

    def create_task(loop, coroutine, **options):
        tasks.append(asyncio.Task(_Watched(coroutine, on_await), loop=loop, **options))
        return tasks[-1]

    loop.set_task_factory(create_task)
    caller = asyncio.create_task(coroutine)
    while unfinished := [task for task in tasks if not task.done()]:
        _, stuck = await asyncio.wait(unfinished, timeout=PATIENCE_SECONDS)
        assert not stuck, f"a task hangs after a cancellation at await {point}"
    loop.set_task_factory(None)
    if len(awaits) < point:
        caller.result()
        return False
    assert caller.cancelled(), f"the cancellation at await {point} was lost"
    return True


async def restart_output_tasks(llm):
    """vLLM never restarts its own tasks, and without them a test cannot ask the engine anything."""
    client = llm.engine_core
    await asyncio.wait([client.resources.output_queue_task, llm.output_handler])
    while not client.outputs_queue.empty():
        client.outputs_queue.get_nowait()
    client.resources.output_queue_task = llm.output_handler = None
    client._ensure_output_queue_task()
    llm._run_output_handler()


async def start_and_stop_before(llm, method, coroutine):
    """Run a caller until it is about to make a call. Return its task, and an event to let it go on.

    To the engine, that caller is the same as one that was killed or whose event loop is blocked.
    """
    call, stopped, go_on = llm.engine_core._call_utility_async, asyncio.Event(), asyncio.Event()

    async def stop_then_call(name, *args, engine):
        if name == method:
            stopped.set()
            await go_on.wait()
        return await call(name, *args, engine=engine)

    llm.engine_core._call_utility_async = stop_then_call
    task = asyncio.create_task(coroutine)
    await stopped.wait()
    del llm.engine_core._call_utility_async
    return task, go_on


@contextmanager
def sending_behind(llm, method, function):
    """Call `function` once a call has been sent, without waiting for the engine's answer."""
    call = llm.engine_core._call_utility_async

    async def call_then_function(name, *args, engine):
        if name == method:
            asyncio.get_running_loop().call_soon(function)
        return await call(name, *args, engine=engine)

    llm.engine_core._call_utility_async = call_then_function
    try:
        yield
    finally:
        del llm.engine_core._call_utility_async


def press_ctrl_c_at(point, function):
    """Interrupt the `point`th line of kvscrub's pausing code. Return whether it got that far."""
    files, lines = (reset.__file__, pause.__file__), []

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in files:
            return None
        if event == "line":
            lines.append(frame.f_lineno)
            if len(lines) == point:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert len(lines) < point, f"the interrupt at line {lines[point - 1]} was lost"
    return False
