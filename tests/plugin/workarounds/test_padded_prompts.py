"""With speculative decoding, a recurrent model is right when one token of a prompt is left."""

import pytest

from tests.engines.cold import TOKENS, cold_answers, like
from tests.engines.driver import driving
from tests.engines.releases import ALIGNED_STATE, RELEASE, RUNNERS, selecting
from tests.engines.scenarios import random_prompt

pytestmark = [
    pytest.mark.hooks,
    pytest.mark.skipif(RELEASE < (0, 25), reason="this scheduler pads no prompt"),
]

TEXT = random_prompt(1, 64)


def join_a_running_batch(model, options):
    """Returns the answers to a prompt of one token and to one with a hit, and which were padded."""
    with driving(model, options, watched=False) as driver:
        block = driver.worker.vllm_config.cache_config.block_size
        prompts = {"alone": TEXT[-1:], "hit": TEXT[: block + 1]}
        cold, padded = cold_answers(driver, prompts.values()), set()
        driver.ask(TEXT[:block] + TEXT[-4:], 1)
        execute_model = driver.worker.execute_model

        def note_then_execute(step):
            for request in step.scheduled_new_reqs:
                if request.req_id in step.scheduled_spec_decode_tokens:
                    padded.add(request.req_id.partition("-")[0])
            return execute_model(step)

        driver.worker.execute_model = note_then_execute
        for name, prompt in prompts.items():
            driver.start(f"before {name}", random_prompt(2, 3), TOKENS)
            driver.add(name, prompt, TOKENS, logprobs=0)
            driver.finish()
        assert driver.outputs["hit"].num_cached_tokens == block
        return list(map(driver.answer, prompts)), cold, padded


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", ["mamba2_hybrid", "gdn_hybrid"])
def test_one_token_of_a_prompt_joins_a_running_batch(host, name, runner):
    if runner == "V2" and RELEASE < (0, 33):
        pytest.skip("this release's V2 runner has no n-gram drafter")
    options = host.engine_defaults | ALIGNED_STATE | {"num_gpu_blocks_override": 40}
    options["enable_prefix_caching"] = True
    options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2}
    if name == "gdn_hybrid":
        if host.has_gpu:
            pytest.skip("with heads that compile, one block is longer than this model's context")
        options["dtype"] = "float16"
    answers, cold, padded = host.run(
        join_a_running_batch, host.model(name), options, environment=selecting(runner)
    )
    assert answers == like(cold, host)
    # A decode node keeps its full graphs.
    assert padded == ({"hit"} if RELEASE >= (0, 30) else set())
