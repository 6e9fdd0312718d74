"""A pooling request that a reset preempts in mid-prefill returns one row for each token."""

import pytest
import torch

import kvscrub
from tests.engines import nans, scenarios
from tests.engines.driver import driving
from tests.engines.releases import RELEASE, RUNNERS, selecting

PROMPT = {"prompt_token_ids": scenarios.random_prompt(1, 40)}
POOLING = {
    "runner": "pooling",
    "skip_tokenizer_init": False,
    "enable_chunked_prefill": True,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 2,
}


def embed_tokens_with_and_without_a_reset(model, options):
    from vllm import PoolingParams
    from vllm.config import PoolerConfig

    options = options | {"pooler_config": PoolerConfig(task="token_embed")}
    # That copy has the tokenizer on which vLLM's pooling front end insists.
    with driving(nans.with_bad_token(model), options, watched=False) as engine:
        for name in ("undisturbed", "reset"):
            engine.llm.llm_engine.add_request(name, PROMPT, PoolingParams(task="token_embed"))
            if name == "reset":
                (request,) = engine.scheduler.requests.values()
                engine.step_until(lambda request=request: request.num_computed_tokens == 32)
                kvscrub.reset(engine.llm)
            engine.finish()
        return [engine.outputs[name].outputs.data.tolist() for name in ("undisturbed", "reset")]


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
def test_the_rows_from_before_a_reset_are_dropped(cpu_host, runner):
    if runner == "V2" and RELEASE < (0, 28):
        pytest.skip("this release's V2 runner cannot embed tokens")
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | POOLING
    undisturbed, reset = cpu_host.run(
        embed_tokens_with_and_without_a_reset, *arguments, environment=selecting(runner)
    )
    assert len(reset) == 40
    torch.testing.assert_close(reset, undisturbed)
