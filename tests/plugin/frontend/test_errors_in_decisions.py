"""A forget ends a decision during the request that warms a hybrid model's prefix cache."""

import asyncio

import pytest

import kvscrub
from tests.engines import scenarios
from tests.engines.processes import FORKED
from tests.engines.releases import ALIGNED_STATE, RELEASE


def forget_during_the_warm_up(model, options):
    async def forget(llm, strategies):
        strategy = object.__new__(strategies.NextTokenStrategy)
        # Its own constructor needs a tokenizer.
        strategies.ReadStrategy.__init__(strategy, strategies.ReadContext(llm, None))
        unset = dict.fromkeys(["lora_request", "trace_headers", "data_parallel_rank"])
        await llm.pause_generation(mode="keep")
        warm_up = asyncio.create_task(
            strategy._warm_shared_prefix([[5] * 40] * 2, "id", priority=0, cache_salt="a", **unset)
        )
        while not (await kvscrub.forget_async(llm, "a", abort=True))["aborted_requests"]:
            assert not warm_up.done()
        (result,) = await asyncio.gather(warm_up, return_exceptions=True)
        return str(result)

    async def start_then_forget():
        with scenarios.async_engine(model, options) as llm, pytest.MonkeyPatch.context() as patches:
            from vllm.entrypoints.openai.decisions import strategies

            patches.setattr(strategies, "MIN_WARM_PREFIX_TOKENS", 1)
            return await forget(llm, strategies)

    return asyncio.run(start_then_forget())


@pytest.mark.slow
@pytest.mark.skipif(RELEASE < (0, 33), reason="this release has no decisions API")
def test_the_decision_does_not_go_on_to_cache_the_prompt_again(cpu_host):
    options = cpu_host.engine_defaults | ALIGNED_STATE | {"enable_prefix_caching": True}
    model = cpu_host.model("mamba2_hybrid")
    error = cpu_host.run(forget_during_the_warm_up, model, options, environment=FORKED)
    assert "was aborted before it had finished" in error
