"""Reset, forget, audit and free mode, with the engine and the workers in processes of their own."""

import asyncio
from unittest.mock import ANY

import pytest

import kvscrub
from kvscrub.plugin.messages.checksums import CORRUPTION_ERROR
from tests.engines import inspector, scenarios
from tests.engines.manual import run_recipe
from tests.engines.processes import FORKED
from tests.plugin.frontend import forget_cases, pause_cases
from tests.public_keys import EMPTY_AUDIT

FREE = {"KVSCRUB_MODE": "free"}
# For hundreds of resets, which Triton's interpreter would make slow.
TORCH = {"KVSCRUB_BACKEND": "torch"}
VERIFY = {"KVSCRUB_VERIFY": "on"}
PROMPT = scenarios.random_prompt(1, 17)


def operate_two_workers(model, options):
    with scenarios.engine(model, options) as llm:
        front_end = llm.llm_engine
        front_end.add_request("0", {"prompt_token_ids": PROMPT}, scenarios.greedy(6))
        front_end.step()
        with kvscrub.empty_cache(llm):
            assert llm.collective_rpc("count_dirty_blocks") == [0, 0]
        (answer,) = scenarios.answers_of(llm.wait_for_completion(use_tqdm=False))
        assert kvscrub.audit(llm) == EMPTY_AUDIT | {
            "cached_blocks": 1,
            "verified_blocks": 1,
            "oldest_cached_seconds": ANY,
        }
        assert llm.collective_rpc("count_dirty_blocks") == [1, 1], "the one that is cached"

        llm.collective_rpc("poison_cache")
        audit = kvscrub.audit(llm)
        for key, blocks in {"non_finite": 1, "corrupt": 1, "free_with_data": 10}.items():
            assert [(one["rank"], len(one["blocks"])) for one in audit[key]] == [
                (0, blocks),
                (1, blocks),
            ]
        kvscrub.reset(llm)
        assert llm.collective_rpc("count_dirty_blocks") == [0, 0]
        pause_cases.a_wake_up_inside_the_block_is_an_error(llm)
        forget_cases.a_forget_reaches_both_workers(llm)
        return answer


def test_an_llm_with_two_workers(cpu_host):
    options = cpu_host.engine_defaults | {
        "tensor_parallel_size": 2,
        "worker_extension_cls": inspector.NAME,
    }
    arguments = cpu_host.model("dense"), options
    answer = cpu_host.run(operate_two_workers, *arguments, environment=FORKED | FREE | VERIFY)
    assert [answer] == cpu_host.transformers_answers("dense", [PROMPT], 6)


async def update_weights_during_a_rollout(llm, checkpoint):
    rollout = llm.generate({"prompt_token_ids": PROMPT}, scenarios.greedy(12), "rollout")
    await anext(rollout)
    await run_recipe("Update the weights", llm=llm, checkpoint=checkpoint)
    return scenarios.answers_of([output async for output in rollout])[-1]


async def check_that_a_draining_pause_is_not_cut_short(llm):
    stream = llm.generate({"prompt_token_ids": PROMPT[:3]}, scenarios.greedy(16), "draining")
    await anext(stream)
    draining = asyncio.create_task(llm.pause_generation(mode="wait", clear_cache=False))
    while not await llm.is_paused():
        pass
    with pytest.raises(kvscrub.KVScrubError, match="still pausing for another caller"):
        await kvscrub.reset_async(llm)
    await draining
    assert [output async for output in stream][-1].outputs[0].finish_reason == "length"
    await kvscrub.reset_async(llm)
    await llm.resume_generation()


async def check_a_nan_in_a_running_request(llm):
    stream = llm.generate({"prompt_token_ids": PROMPT[:3]}, scenarios.greedy(40), "victim")
    await anext(stream)
    await llm.pause_generation(mode="keep", clear_cache=False)
    await llm.collective_rpc("poison_cache")
    (finding,) = (await kvscrub.audit_async(llm))["non_finite"]
    assert finding["requests"] == ["victim"]

    await kvscrub.reset_async(llm, abort=True)
    assert [output async for output in stream][-1].outputs[0].finish_reason == "abort"
    assert await llm.is_paused()
    await llm.resume_generation()
    assert await kvscrub.audit_async(llm) == EMPTY_AUDIT


async def check_a_corrupt_block_in_a_running_request(llm):
    stream = llm.generate({"prompt_token_ids": PROMPT}, scenarios.greedy(40), "victim")
    await anext(stream)
    await llm.pause_generation(mode="keep", clear_cache=False)
    await llm.collective_rpc("poison_cache")
    (finding,) = (await kvscrub.audit_async(llm))["corrupt"]
    assert (finding["requests"], finding["layers"]) == (["victim"], [])

    await llm.resume_generation()
    assert [output async for output in stream][-1].outputs[0].stop_reason == CORRUPTION_ERROR
    await kvscrub.reset_async(llm)


def operate_an_async_llm(model, options, checkpoint):
    async def operate():
        with scenarios.async_engine(model, options) as llm:
            assert (await llm.collective_rpc("is_scheduling_asynchronous")) == [True]
            with pytest.raises(TypeError, match="reset_async"):
                kvscrub.reset(llm)
            rollout = await update_weights_during_a_rollout(llm, checkpoint)
            await check_that_a_draining_pause_is_not_cut_short(llm)
            await check_a_nan_in_a_running_request(llm)
            await check_a_corrupt_block_in_a_running_request(llm)
            for case in forget_cases.ASYNC_CASES + pause_cases.ASYNC_CASES:
                await case(llm)
            return rollout

    return asyncio.run(operate())


def test_an_async_llm_that_schedules_asynchronously(cpu_host):
    options = cpu_host.engine_defaults | {
        "async_scheduling": True,
        "worker_extension_cls": inspector.NAME,
    }
    arguments = cpu_host.model("dense"), options, cpu_host.model("retrained_dense")
    rollout = cpu_host.run(
        operate_an_async_llm, *arguments, environment=FORKED | FREE | TORCH | VERIFY
    )

    (old,) = cpu_host.transformers_answers("dense", [PROMPT], len(rollout))
    switch = next(at for at, token in enumerate(rollout) if token != old[at])
    after = [PROMPT + rollout[:switch]], len(rollout) - switch
    assert 0 < switch < len(rollout) - 2
    assert [rollout[switch:]] == cpu_host.transformers_answers("retrained_dense", *after)
