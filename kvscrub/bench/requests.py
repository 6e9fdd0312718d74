"""The requests of a timed pass."""

import random
import time
from typing import Any, TypeAlias

from kvscrub.adapters.errors import KVScrubError

Prompts: TypeAlias = list[dict[str, list[int]]]


def random_prompts(llm: Any, count: int, length: int) -> Prompts:
    tokens = range(llm.llm_engine.model_config.get_vocab_size())
    return [{"prompt_token_ids": random.choices(tokens, k=length)} for _ in range(count)]


def greedy(answer_tokens: int) -> Any:
    """Return `SamplingParams` for an answer of exactly this length."""
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=answer_tokens, ignore_eos=True, detokenize=False
    )


def seconds_to_answer(llm: Any, prompts: Prompts, answer_tokens: int) -> float:
    sampling = greedy(answer_tokens)
    started_at = time.perf_counter()
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - started_at
    if any(output.outputs[0].finish_reason == "error" for output in outputs):
        raise KVScrubError("a request ended with an error, so its pass cannot be timed")
    return seconds
