"""With a drafter, a hybrid model's prefix hit covers only what its attention blocks hold."""

import pytest

from tests.engines.cold import TOKENS, cold_answers, like
from tests.engines.driver import driving
from tests.engines.machine import engine_for
from tests.engines.releases import RELEASE
from tests.engines.scenarios import random_prompt

pytestmark = [
    pytest.mark.hooks,
    pytest.mark.skipif(RELEASE >= (0, 26), reason="this release exempts Mamba groups itself"),
]


def extend_a_prompt_of_whole_blocks(model, options):
    with driving(model, options, watched=False) as driver:
        block = driver.worker.vllm_config.cache_config.block_size
        prompt = random_prompt(1, 2 * block + 5)
        cold = cold_answers(driver, [prompt])
        driver.ask(prompt[: 2 * block], 1)
        driver.add("longer", prompt, TOKENS, logprobs=0)
        driver.finish()
        return [driver.answer("longer")], cold


def test_an_eagle_drafter_whose_layers_have_the_targets_prefix(cpu_host):
    engine = engine_for(cpu_host, "mamba2_hybrid", speculates=True)
    answers, cold = cpu_host.run(extend_a_prompt_of_whole_blocks, *engine)
    assert answers == like(cold, cpu_host)
