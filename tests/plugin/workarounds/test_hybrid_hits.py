"""With NIXL, a hybrid model's request gets a prefix hit only as far as it will have its state."""

import pytest

from tests.engines.cold import TOKENS, cold_answers, like
from tests.engines.driver import Driver
from tests.engines.nixl_pair import pair
from tests.engines.releases import ALIGNED_STATE, RUNNERS, selecting
from tests.engines.scenarios import random_prompt

TEXT = random_prompt(1, 105)
PROMPTS = {"local": TEXT[:70], "remote": TEXT[:41], "scored": TEXT[:100]}


def prompt_logprobs_of(driver, name, salt):
    driver.add(name, PROMPTS["scored"], 1, salt=salt, prompt_logprobs=0)
    driver.finish()
    pairs = zip(PROMPTS["scored"][1:], driver.outputs[name].prompt_logprobs[1:], strict=True)
    return [choices[token].logprob for token, choices in pairs]


def count_shared_blocks(driver):
    """Of the request that is loading, the blocks that were already cached."""
    driver.step()
    return len(driver.held & driver.cached)


def hit_attention_but_no_state(model, options):
    with pair(model, options, "NixlConnector") as engines:
        decode = engines.decode
        cold = decode.run(cold_answers, [PROMPTS["local"], PROMPTS["remote"]])
        # This caches three blocks of attention, but only the state after the third.
        decode.run(Driver.ask, TEXT, 1)
        scores = [decode.run(prompt_logprobs_of, f"with salt {salt}", salt) for salt in (None, "a")]

        place = engines.compute("remote", PROMPTS["remote"])
        asking = {"logprobs": 0, "extra_args": {"kv_transfer_params": place}}
        decode.run(Driver.add, "remote", PROMPTS["remote"], TOKENS, **asking)
        num_shared = decode.run(count_shared_blocks)
        engines.step_until(lambda: decode.run(Driver.tokens, "remote"))
        decode.run(Driver.finish)

        decode.run(Driver.add, "local", PROMPTS["local"], TOKENS, logprobs=0)
        decode.run(Driver.finish)
        answers = [decode.run(Driver.answer, name) for name in ("local", "remote")]
        return answers, cold, scores, num_shared


@pytest.mark.slow
def test_requests_that_load_their_state_and_that_load_nothing(cpu_host):
    options = cpu_host.engine_defaults | ALIGNED_STATE
    options |= {"enable_prefix_caching": True, "num_gpu_blocks_override": 40}
    options |= {"block_size": 32, "max_model_len": 128}
    answers, cold, (scores, cold_scores), num_shared = cpu_host.run(
        hit_attention_but_no_state,
        cpu_host.model("mamba2_hybrid"),
        options,
        environment=selecting(RUNNERS[0]),
    )
    assert answers == like(cold, cpu_host)
    assert scores == pytest.approx(cold_scores, abs=1e-3)
    assert num_shared == 1, "a decode node keeps its hits in the attention layers"
