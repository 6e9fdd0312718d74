"""Many requests through a pool that wraps over and over get the same tokens as without kvscrub."""

import random

import pytest

import kvscrub
from tests.engines import scenarios


def serve(model, options, requests, longest):
    """All requests wait from the start, so both engines form the same batches."""
    dice = random.Random(0)
    prompts = [scenarios.random_prompt(seed, dice.randint(2, longest)) for seed in range(requests)]
    with scenarios.engine(model, options) as llm:
        answers = scenarios.answers_of(scenarios.generate(llm, prompts))
        return answers, kvscrub.status(llm)[0]["blocks_cleared"]


@pytest.mark.parametrize("name", ["dense", "mamba2_hybrid"])
@pytest.mark.slow
def test_the_tokens_are_the_same(host, name):
    requests, longest, blocks, wraps = (5000, 60, 64, 100) if host.has_gpu else (8, 4, 5, 2)
    options = host.engine_defaults | {
        "num_gpu_blocks_override": blocks,
        "max_model_len": longest + scenarios.ANSWER_TOKENS,
        # For larger batches 0.26 samples with a kernel that the interpreter cannot run.
        "max_num_seqs": 16 if host.has_gpu else 4,
        "enable_prefix_caching": False,
    }
    (stock, _), *ours = (
        host.run(
            serve, host.model(name), options, requests, longest, environment={"KVSCRUB_MODE": mode}
        )
        for mode in ("off", "allocate", "free")
    )
    for answers, cleared in ours:
        assert answers == stock
        assert cleared >= wraps * (blocks - 1)
