"""Forgetting a salt, on engines that other tests have started in processes of their own."""

import asyncio

import pytest

import kvscrub
from tests.engines import scenarios
from tests.public_keys import EMPTY_AUDIT

PROMPT = scenarios.random_prompt(2, 17)


def a_forget_reaches_both_workers(llm):
    """In free mode, so only cached blocks have data."""
    for salt in ("leaves", "stays"):
        scenarios.generate(llm, [PROMPT], salt)
    assert llm.collective_rpc("count_dirty_blocks") == [2, 2]
    llm.llm_engine.add_request("0", scenarios.salted(PROMPT, "leaves"), scenarios.greedy(40))

    receipt = kvscrub.forget(llm, "leaves", abort=True)
    assert [output.outputs[0].finish_reason for output in llm.llm_engine.step()] == ["abort"]
    assert not llm.llm_engine.has_unfinished_requests()
    assert llm.collective_rpc("count_dirty_blocks") == [1, 1]
    workers = kvscrub.status(llm)
    assert receipt["bytes"] == receipt["blocks"] * sum(one["bytes_per_block"] for one in workers)
    assert receipt["aborted_requests"] == 1


async def _last_output(stream):
    return [output async for output in stream][-1].outputs[0]


def _generate(llm, name, salt, tokens):
    return llm.generate(scenarios.salted(PROMPT, salt), scenarios.greedy(tokens), name)


async def other_tenants_go_on_during_a_forget(llm):
    right = await _last_output(_generate(llm, "alone", None, 20))
    staying, leaving = _generate(llm, "a", "stays", 20), _generate(llm, "b", "leaves", 40)
    await asyncio.gather(anext(staying), anext(leaving))
    with pytest.raises(kvscrub.KVScrubError, match="1 request with that salt is unfinished"):
        await kvscrub.forget_async(llm, "leaves")
    receipts = await asyncio.gather(
        *(kvscrub.forget_async(llm, "leaves", abort=True) for _ in "12")
    )
    assert sum(receipt["aborted_requests"] for receipt in receipts) == 1
    assert await kvscrub.audit_async(llm, cache_salt="leaves") == EMPTY_AUDIT
    assert (await _last_output(leaving)).finish_reason == "abort"
    assert (await _last_output(staying)).token_ids == right.token_ids


async def a_paused_engine_forgets_and_stays_paused(llm):
    await _last_output(_generate(llm, "before", "leaves", 2))
    await llm.pause_generation(mode="keep", clear_cache=False)
    assert (await kvscrub.forget_async(llm, "leaves"))["blocks"] == 2
    assert await llm.is_paused()
    await llm.resume_generation()


ASYNC_CASES = (other_tenants_go_on_during_a_forget, a_paused_engine_forgets_and_stays_paused)
