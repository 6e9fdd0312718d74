"""An `OffloadingConnector` stores nothing that a finished request has not computed."""

import pytest

import kvscrub
from tests.engines.cold import TOKENS, cold_answers, like
from tests.engines.driver import driving
from tests.engines.offloading import OFFLOADING, connector_config, offload_to_host_memory
from tests.engines.scenarios import random_prompt

pytestmark = pytest.mark.hooks

PROMPT = random_prompt(1, 45)


def abort_with_a_reset(driver):
    driver.add("prefilling", PROMPT)
    driver.add("waiting", random_prompt(2, 45))
    driver.step()
    kvscrub.reset(driver.llm, abort=True)
    return PROMPT


def abort_as_a_client(driver):
    driver.add("prefilling", PROMPT)
    driver.step()
    driver.abort("prefilling")
    return PROMPT


def end_with_the_last_token_of_a_block(driver):
    answer, _ = driver.ask(PROMPT, 3)
    return [*PROMPT, *answer, 5]


def end_then_load(model, options):
    with pytest.MonkeyPatch.context() as patches:
        memory = offload_to_host_memory(patches)
        # A reset drops the stores that are running, and zeroes their blocks.
        memory.is_hurried = memory.is_discarding = True
        with driving(model, options, watched=False) as driver:
            answers, prompts = [], []
            for end in (abort_with_a_reset, abort_as_a_client, end_with_the_last_token_of_a_block):
                kvscrub.reset(driver.llm)
                prompts.append(end(driver))
                driver.ask([5], 3)
                assert driver.llm.reset_prefix_cache()
                driver.add(end.__name__, prompts[-1], TOKENS, logprobs=0)
                driver.finish()
                answers.append(driver.answer(end.__name__))
            assert driver.outputs[end.__name__].num_cached_tokens >= 32
            return answers, cold_answers(driver, prompts)


def test_after_an_abort_during_a_prefill_and_after_the_last_token(cpu_host):
    options = cpu_host.engine_defaults | {
        "enable_prefix_caching": True,
        "enable_chunked_prefill": True,
        "max_num_batched_tokens": 24,
        "kv_transfer_config": connector_config(OFFLOADING, offload_prompt_only=False),
    }
    answers, cold = cpu_host.run(end_then_load, cpu_host.model("dense"), options)
    assert answers == like(cold, cpu_host)
