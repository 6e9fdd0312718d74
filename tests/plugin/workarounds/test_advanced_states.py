"""A recurrent state that decoding has advanced does not get the hash of its prompt."""

import pytest

from tests.engines.cold import TOKENS, cold_answers, like
from tests.engines.driver import driving
from tests.engines.releases import ALIGNED_STATE, RELEASE
from tests.engines.scenarios import random_prompt

pytestmark = [
    pytest.mark.hooks,
    pytest.mark.skipif(RELEASE < (0, 26), reason="this release has no hits inside a block"),
]


def extend_a_prompt_that_ends_inside_a_block(model, options):
    with driving(model, options, watched=False) as driver:
        prompt = random_prompt(1, 45)
        cold = cold_answers(driver, [prompt])
        driver.ask(prompt[:40], 2)
        cached = driver.scheduler.kv_cache_manager.block_pool.blocks
        hashes = [block.block_hash for block in cached if block.block_hash]
        driver.add("longer", prompt, TOKENS, logprobs=0)
        driver.finish()
        return len(hashes) - len(set(hashes)), [driver.answer("longer")], cold


def test_a_prompt_that_ends_at_a_hash_boundary(cpu_host):
    options = cpu_host.engine_defaults | ALIGNED_STATE
    options |= {"enable_prefix_caching": True, "async_scheduling": True, "prefix_match_unit": 8}
    # Checksums would repair a hit on the wrong state.
    num_repeated_hashes, answers, cold = cpu_host.run(
        extend_a_prompt_that_ends_inside_a_block,
        cpu_host.model("mamba2_hybrid"),
        options,
        environment={"KVSCRUB_VERIFY": "off"},
    )
    assert (num_repeated_hashes, answers) == (0, like(cold, cpu_host))
