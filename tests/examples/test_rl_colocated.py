"""`examples/rl_colocated.py`: every step's rollouts must come from that step's weights."""

import re

import pytest

from tests.engines import scenarios
from tests.examples import support
from tests.examples.support import ROUNDING, STOCK, WITH_OFFLOADING, WRONG

PROMPT = scenarios.random_prompt(1, 34)
SLEEPING = {"enable_sleep_mode": True, "worker_cls": "tests.examples.workers.Level2Worker"}


def train(model, options):
    """Returns the gaps of the rollouts before and after a step of training."""
    from transformers import AutoModelForCausalLM

    from examples import rl_colocated

    policy = AutoModelForCausalLM.from_pretrained(model)
    sampling = scenarios.greedy(2, temperature=1, n=2, seed=1, logprobs=0)
    with support.engine(model, options) as llm:
        prompts = [{"prompt_token_ids": PROMPT}]
        gaps = list(rl_colocated.train(llm, policy, prompts, sampling, 2, learning_rate=0.2))
        assert llm.llm_engine.is_sleeping() == ("enable_sleep_mode" in options)
        return gaps


@pytest.mark.parametrize("sleeps", [False, True], ids=["offloading", "sleep and files"])
def test_no_rollout_loads_the_old_weights_blocks(cpu_host, tmp_path, sleeps):
    def gaps_with(environment):
        files = support.with_a_store_that_stays(tmp_path / str(len(environment)))
        options = cpu_host.engine_defaults | (SLEEPING | files if sleeps else WITH_OFFLOADING)
        options["enable_prefix_caching"] = False
        return cpu_host.run(train, cpu_host.model("dense"), options, environment=environment)

    assert max(gaps_with({})) < ROUNDING
    before, after = gaps_with(STOCK)
    assert before < ROUNDING < WRONG < after


@pytest.mark.long
def test_the_program(cpu_host, cpu_environment, tmp_path):
    """Without sleep mode, which vLLM's CPU platform refuses."""
    model = support.with_tokenizer(cpu_host.model("dense"), tmp_path / "model")
    options = cpu_host.engine_defaults | {"model": model, "prompt": "abc" * 6, "steps": 2}
    flags = [*support.as_flags(options | {"learning_rate": 0.2}), "--no-enable-sleep-mode"]
    printed = support.run_copy("rl_colocated.py", flags, cpu_environment, tmp_path)
    gaps = [float(gap) for gap in re.findall(r"differ by (\S+)", printed)]
    assert [gap < ROUNDING for gap in gaps] == [True, True]
