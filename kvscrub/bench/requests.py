"""The requests of a timed pass."""

import random
import time
from typing import Any, TypeAlias

from kvscrub.adapters.errors import KVScrubError
from kvscrub.bench.hooks import core_of

Prompts: TypeAlias = list[dict[str, list[int]]]

_STOP_TOKEN, _LARGEST_BIAS = 9, 100.0


def random_prompts(llm: Any, count: int, length: int) -> Prompts:
    tokens = range(llm.llm_engine.model_config.get_vocab_size())
    return [{"prompt_token_ids": random.choices(tokens, k=length)} for _ in range(count)]


def greedy(answer_tokens: int) -> Any:
    """Return `SamplingParams` for an answer of exactly this length."""
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=answer_tokens, ignore_eos=True, detokenize=False
    )


def ending_at_stop_token(answer_tokens: int) -> Any:
    """As `greedy`, but the engine cannot foresee the end, as it cannot for most real answers."""
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0,
        min_tokens=answer_tokens - 1,
        max_tokens=answer_tokens + 1,
        stop_token_ids=[_STOP_TOKEN],
        logit_bias={_STOP_TOKEN: _LARGEST_BIAS},
        ignore_eos=True,
        detokenize=False,
    )


def seconds_to_answer(llm: Any, prompts: Prompts, answer_tokens: int) -> float:
    """The first request and every second one end at a stop token, and the others at their length.

    The time includes the step that is in flight at a stop token, for which a next request waits.
    """
    core = core_of(llm)
    # vLLM refuses a bias on the logits in an engine with a drafter.
    can_stop = answer_tokens > 1 and not core.vllm_config.speculative_config
    sampling = [
        (ending_at_stop_token if can_stop and row % 2 == 0 else greedy)(answer_tokens)
        for row in range(len(prompts))
    ]
    started_at = time.perf_counter()
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    while core.batch_queue:
        llm.llm_engine.step()
    seconds = time.perf_counter() - started_at
    if any(output.outputs[0].finish_reason == "error" for output in outputs):
        raise KVScrubError("a request ended with an error, so its pass cannot be timed")
    # Older V2 runners hold back a stop token for one token more, which they do in every pass.
    if any(len(output.outputs[0].token_ids) < answer_tokens for output in outputs):
        raise KVScrubError(f"an answer had fewer than {answer_tokens} tokens")
    return seconds
