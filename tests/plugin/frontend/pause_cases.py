"""What must hold for a pause. `test_reset_and_audit.py` runs each case on an engine that it has."""

import asyncio
import itertools
import os
import socket
from functools import partial

import pytest

import kvscrub
from kvscrub.plugin.frontend import pause as frontend_pause
from kvscrub.plugin.frontend.client import send_to_all_engines
from kvscrub.plugin.messages import engine_calls
from tests.engines import scenarios
from tests.engines.server import PATIENCE_SECONDS
from tests.plugin.frontend import interruptions

PROMPT = {"prompt_token_ids": scenarios.random_prompt(1, 3)}
RESUMED = "resumed the engine inside"


async def _pauses(llm):
    (worker,) = await kvscrub.status_async(llm)
    return worker["pauses"]


async def _assert_released(llm, when=""):
    assert not await llm.is_paused(), f"still paused {when}"
    assert await _pauses(llm) == [], f"a holder remains {when}"
    call = llm.engine_core.call_utility_async
    assert await call("kvscrub_acquire_lock", "test") == "test", f"still locked {when}"
    await call("kvscrub_release_lock", "test")


async def _use_empty_cache(llm):
    async with kvscrub.empty_cache_async(llm):
        await asyncio.sleep(0)


async def overlapping_callers_are_listed(llm):
    async with kvscrub.empty_cache_async(llm):
        await asyncio.gather(kvscrub.reset_async(llm), kvscrub.reset_async(llm))
        assert await llm.is_paused()
        (before,) = await _pauses(llm)
        async with kvscrub.empty_cache_async(llm):
            outer, inner = await _pauses(llm)
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    assert inner == {"holder": holder, "seconds": inner["seconds"]}
    assert outer["seconds"] > max(before["seconds"], inner["seconds"])
    await _assert_released(llm)


async def a_resume_inside_the_block_is_an_error(llm):
    async def resume_and_pause():
        await llm.resume_generation()
        await llm.pause_generation(mode="keep", clear_cache=False)

    async def resume_and_reset():
        await llm.resume_generation()
        await kvscrub.reset_async(llm)

    wake_up = partial(llm.wake_up, ["scheduling"])
    for resume in (llm.resume_generation, wake_up, resume_and_reset, resume_and_pause):
        with pytest.raises(kvscrub.KVScrubError, match=RESUMED):
            async with kvscrub.empty_cache_async(llm):
                await resume()
        assert await llm.is_paused() == (resume is resume_and_pause)
    await llm.resume_generation()

    async def resume_and_fail():
        await llm.resume_generation()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        async with kvscrub.empty_cache_async(llm):
            await resume_and_fail()
    await _assert_released(llm)


async def a_resume_after_the_clear_fails_only_a_block(llm):
    async def enter():
        async with kvscrub.empty_cache_async(llm):
            pytest.fail("the block ran on an engine that was not paused")

    resumes = []

    def resume():
        resumes.append(asyncio.ensure_future(llm.resume_generation()))

    with interruptions.sending_behind(llm, "kvscrub_reset", resume):
        assert await kvscrub.reset_async(llm) == {"connectors_not_reset": []}
        with pytest.raises(kvscrub.KVScrubError, match="block has not run"):
            await enter()
    await asyncio.gather(*resumes)
    await _assert_released(llm)


async def a_pause_that_waits_for_a_step_can_be_ended(llm):
    stream = llm.generate(PROMPT, scenarios.greedy(48), "running")
    await anext(stream)

    async def finish_reason():
        return [output async for output in stream][-1].outputs[0].finish_reason

    with (
        interruptions.sending_behind(
            llm, "kvscrub_pause", lambda: asyncio.ensure_future(llm.resume_generation())
        ),
        pytest.raises(kvscrub.KVScrubError, match="another caller resumed the engine"),
    ):
        await kvscrub.reset_async(llm)
    assert llm.output_processor.request_states, "the refusal waited for the request to end"

    # As after all tasks are cancelled: no later call comes to wake the engine.
    send_to_all_engines(llm, engine_calls.pause, "cancelled")
    send_to_all_engines(llm, engine_calls.resume, "cancelled")
    assert await asyncio.wait_for(finish_reason(), PATIENCE_SECONDS) == "length"
    await _assert_released(llm)


async def a_cancellation_at_any_await_releases_all(llm):
    for use, all_tasks in itertools.product((kvscrub.reset_async, _use_empty_cache), (False, True)):
        point = 1
        while await interruptions.cancel_at(point, use(llm), all_tasks):
            if all_tasks:
                await interruptions.restart_output_tasks(llm)
            await _assert_released(llm, f"after await {point} of {use.__name__}, {all_tasks=}")
            point += 1
        assert point > 10


async def a_silent_caller_keeps_only_the_pause_of_a_block(llm):
    stop_before = partial(interruptions.start_and_stop_before, llm)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(frontend_pause, "_TRIES_BEFORE_EXPIRY", 2)
        for method in ("pause", "reset", "release_lock"):
            task, go_on = await stop_before(f"kvscrub_{method}", _use_empty_cache(llm))
            await kvscrub.reset_async(llm)
            await _assert_released(llm, f"by a caller that stopped before {method}")
            go_on.set()
            with pytest.raises(kvscrub.KVScrubError):
                await task
            await _assert_released(llm, f"by a caller that went on with {method}")

        task, go_on = await stop_before("kvscrub_resume", _use_empty_cache(llm))
        await kvscrub.reset_async(llm)
        await _assert_released(llm)
        go_on.set()
        await task

        async with kvscrub.empty_cache_async(llm):
            task, go_on = await stop_before("kvscrub_reset", kvscrub.reset_async(llm))
            await kvscrub.reset_async(llm)
            assert (await llm.is_paused(), len(await _pauses(llm))) == (True, 1)
        go_on.set()
        with pytest.raises(kvscrub.KVScrubError):
            await task

    never_ended = kvscrub.empty_cache_async(llm)
    await never_ended.__aenter__()
    await kvscrub.reset_async(llm)
    assert await llm.is_paused()
    await llm.resume_generation()
    await kvscrub.reset_async(llm)
    await _assert_released(llm, "after the operator's resume")
    with pytest.raises(kvscrub.KVScrubError, match=RESUMED):
        await never_ended.__aexit__(None, None, None)


ASYNC_CASES = (
    overlapping_callers_are_listed,
    a_resume_inside_the_block_is_an_error,
    a_resume_after_the_clear_fails_only_a_block,
    a_pause_that_waits_for_a_step_can_be_ended,
    a_silent_caller_keeps_only_the_pause_of_a_block,
    a_cancellation_at_any_await_releases_all,
)


def a_wake_up_inside_the_block_is_an_error(llm):
    def wake_up_and_fail():
        llm.wake_up(["scheduling"])
        raise ZeroDivisionError

    with pytest.raises(kvscrub.KVScrubError, match=RESUMED), kvscrub.empty_cache(llm):
        llm.wake_up(["scheduling"])
    with pytest.raises(ZeroDivisionError), kvscrub.empty_cache(llm):
        wake_up_and_fail()
