"""What each engine of `kvscrub bench --end-to-end` runs.

Its arguments are a folder that all the engines share, and a kind of model.
"""

import random
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from kvscrub.harness.engine_process import Report, running_engine, serve
from kvscrub.harness.job import Job
from kvscrub.plugin.frontend.status import status


class Load(TypedDict):
    requests: int
    prompt_tokens: int
    answer_tokens: int


class Run(TypedDict):
    model: str
    load: Load
    tokens_per_s: list[float]
    """Generated tokens only, for each pass."""
    blocks_cleared: int
    limits: list[str]


LOAD = Load(requests=256, prompt_tokens=256, answer_tokens=128)
INTERPRETED_LOAD = Load(requests=2, prompt_tokens=4, answer_tokens=2)
_PASSES, _INTERPRETED_PASSES = 10, 3


def run(folder: Path, kind: str, job: Job, report: Report) -> Run:
    from kvscrub.bench.models import describe_model

    load = INTERPRETED_LOAD if job["interpreted"] else LOAD
    passes = _INTERPRETED_PASSES if job["interpreted"] else _PASSES
    with running_engine(job, partial(describe_model, kind, folder), report) as llm:
        model_config = llm.llm_engine.model_config
        speeds = []
        # The first pass compiles whatever the engine's own warm-up has missed.
        for number in range(1 + passes):
            speeds.append(tokens_per_second(llm, load, model_config.get_vocab_size(), number))
            name = f"pass {number} of {passes}" if number else "warm-up"
            report(f"{name}: {speeds[-1]:,.1f} tokens per second")
        workers = status(llm)
    return Run(
        model=model_config.model,
        load=load,
        tokens_per_s=speeds[1:],
        blocks_cleared=sum(worker["blocks_cleared"] for worker in workers),
        limits=workers[0]["limits"],
    )


def tokens_per_second(llm: Any, load: Load, vocabulary: int, seed: int) -> float:
    """Time one pass. A seed for each pass gives both sides the same prompts, and no prefix hit."""
    from vllm import SamplingParams

    draw = partial(random.Random(seed).choices, range(vocabulary), k=load["prompt_tokens"])
    prompts = [{"prompt_token_ids": draw()} for _ in range(load["requests"])]
    greedy = SamplingParams(
        temperature=0, max_tokens=load["answer_tokens"], ignore_eos=True, detokenize=False
    )
    started_at = time.perf_counter()
    outputs = llm.generate(prompts, greedy, use_tqdm=False)
    seconds = time.perf_counter() - started_at
    return sum(len(output.outputs[0].token_ids) for output in outputs) / seconds


if __name__ == "__main__":
    serve(partial(run, Path(sys.argv[1]), sys.argv[2]))
