"""No request hits a block before a step has written the tokens that the hit covers."""

from math import ceil

import pytest

from tests.engines.cold import TOKENS, cold_answers, like
from tests.engines.driver import driving
from tests.engines.releases import ALIGNED_STATE, RELEASE
from tests.engines.scenarios import random_prompt

pytestmark = pytest.mark.hooks

BLOCK = 16
TEXT = random_prompt(1, 120)
CACHING = {"enable_prefix_caching": True, "enable_chunked_prefill": True, "max_model_len": 128}


def preempt_in_the_step_that_schedules(model, options, chunk):
    """An urgent request needs a block in the step that has scheduled the victim's third chunk."""
    with driving(model, options | {"long_prefill_token_threshold": chunk}, watched=False) as driver:
        cold, pool = cold_answers(driver, [TEXT]), driver.pool
        # From 0.35, vLLM does not cut a prompt into chunks while it is the only request.
        driver.add("bystander", random_prompt(2, 4), 8)
        driver.add("victim", TEXT, TOKENS, priority=9, logprobs=0)
        driver.step()
        driver.add("urgent", random_prompt(3, BLOCK), TOKENS)
        driver.step()
        for_third_chunk = ceil(3 * chunk / BLOCK) - ceil(2 * chunk / BLOCK)
        others = pool.get_new_blocks(pool.get_num_free_blocks() - for_third_chunk)
        driver.step()
        assert [one.num_preemptions for one in driver.scheduler.requests.values()] == [0, 1, 0]
        pool.free_blocks(others)
        driver.finish()
        driver.add("later", TEXT, TOKENS, logprobs=0)
        driver.finish()
        assert driver.outputs["later"].num_cached_tokens == 112
        return [driver.answer("victim"), driver.answer("later")], cold * 2


@pytest.mark.parametrize("chunk", [32, 20], ids=["new-blocks", "a-partly-written-block"])
def test_a_request_that_is_preempted_in_the_step_that_schedules_it(cpu_host, chunk):
    options = cpu_host.engine_defaults | CACHING
    options |= {"scheduling_policy": "priority", "num_gpu_blocks_override": 16}
    model = cpu_host.model("dense")
    answers, cold = cpu_host.run(preempt_in_the_step_that_schedules, model, options, chunk)
    assert answers == like(cold, cpu_host)


def hit_inside_a_block_of_the_same_step(model, options):
    """The last request of each pair hits 24 tokens, half of a block that the first one receives."""
    prompts = [TEXT[:41], TEXT[:33]]
    with driving(model, options, watched=False) as driver:
        cold, answers = cold_answers(driver, prompts), []
        for keeps_attention in (True, False):
            assert driver.llm.reset_prefix_cache()
            driver.start(f"first {keeps_attention}", TEXT[:25], 2)
            attention = driver.blocks_of("first", driver.layer_named("attn"))
            driver.finish()
            if not keeps_attention:
                # The first request then computes that block, and does not copy it.
                driver.pool.evict_blocks(set(attention))
            names = [f"{len(prompt)} {keeps_attention}" for prompt in prompts]
            for name, prompt in zip(names, prompts, strict=True):
                driver.add(name, prompt, TOKENS, logprobs=0)
            driver.finish()
            assert driver.outputs[names[1]].num_cached_tokens >= 24
            answers += map(driver.answer, names)
        return answers, cold * 2


@pytest.mark.skipif(RELEASE < (0, 26), reason="a hit always ends with a block")
def test_a_hit_inside_a_block_that_the_same_step_fills(host):
    options = host.engine_defaults | CACHING | ALIGNED_STATE
    options |= {"prefix_match_unit": 8, "num_gpu_blocks_override": 40}
    model = host.model("mamba2_hybrid")
    answers, cold = host.run(hit_inside_a_block_of_the_same_step, model, options)
    assert answers == like(cold, host)
