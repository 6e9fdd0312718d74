"""What each engine of `kvscrub bench --end-to-end` runs.

Its arguments are a folder that all the engines share, a kind of model, and the seconds for a load.
"""

import sys
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, TypedDict

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.bench.hooks import as_stock_vllm, step_until_idle
from kvscrub.bench.pairs import run_rounds
from kvscrub.bench.requests import random_prompts, seconds_to_answer
from kvscrub.commands.launcher import SIDES
from kvscrub.harness.engine_process import Report, running_engine, serve
from kvscrub.harness.job import Job
from kvscrub.plugin.frontend.status import status


class Load(TypedDict):
    requests: int
    prompt_tokens: int
    answer_tokens: int


class Pairs(TypedDict):
    load: Load
    tokens_per_s: list[dict[str, float]]
    """For each pair of passes, by side."""


class Run(TypedDict):
    model: str
    pairs: dict[str, Pairs]
    """By the name of the load."""


LOADS = {
    "one user": Load(requests=1, prompt_tokens=64, answer_tokens=48),
    "decode": Load(requests=128, prompt_tokens=64, answer_tokens=48),
    "prefill": Load(requests=8, prompt_tokens=2040, answer_tokens=1),
}
INTERPRETED_LOADS = {
    "one user": Load(requests=1, prompt_tokens=4, answer_tokens=2),
    "decode": Load(requests=2, prompt_tokens=4, answer_tokens=2),
    "prefill": Load(requests=1, prompt_tokens=8, answer_tokens=1),
}


def run(folder: Path, kind: str, seconds: float, job: Job, report: Report) -> Run:
    from kvscrub.bench.models import describe_model

    with running_engine(job, partial(describe_model, kind, folder), report) as llm:
        # A pipeline stage can have no cache.
        worker = max(status(llm), key=itemgetter("bytes_per_block"))
        if not worker["bytes_per_block"]:
            reason = "; ".join(worker["limits"]) or "it has no block to clear"
            raise InvalidValueError(f"kvscrub has no cost to measure here, because {reason}")
        pairs = {}
        for name, load in (INTERPRETED_LOADS if job["interpreted"] else LOADS).items():
            report(f"timing the load named {name}")
            pairs[name] = _time_pairs(llm, load, seconds)
        return Run(model=llm.llm_engine.model_config.model, pairs=pairs)


def _time_pairs(llm: Any, wanted: Load, seconds: float) -> Pairs:
    longest = llm.llm_engine.model_config.max_model_len - wanted["answer_tokens"]
    load = wanted | {"prompt_tokens": min(wanted["prompt_tokens"], longest)}
    passes = {side: partial(time_pass, llm, load, side) for side in SIDES}
    return Pairs(load=load, tokens_per_s=run_rounds(passes, seconds))


def time_pass(llm: Any, load: Load, side: str) -> float:
    """Return one pass's tokens per second. kvscrub must clear blocks on its own side only."""
    cleared_before = _blocks_cleared(llm)
    with as_stock_vllm(llm) if side == "stock" else nullcontext():
        speed = _tokens_per_second(llm, load)
        step_until_idle(llm)
    cleared = _blocks_cleared(llm) - cleared_before
    if bool(cleared) != (side == "kvscrub"):
        raise KVScrubError(f"kvscrub cleared {cleared} blocks in a pass of the {side} side")
    return speed


def _tokens_per_second(llm: Any, load: Load) -> float:
    """Count the answers' tokens, or the prompts' if an answer is one token."""
    # New prompts for every pass, so that none hits the prefix cache.
    prompts = random_prompts(llm, load["requests"], load["prompt_tokens"])
    seconds = seconds_to_answer(llm, prompts, load["answer_tokens"])
    counted = load["answer_tokens"] if load["answer_tokens"] > 1 else load["prompt_tokens"]
    return load["requests"] * counted / seconds


def _blocks_cleared(llm: Any) -> int:
    return sum(worker["blocks_cleared"] for worker in status(llm))


if __name__ == "__main__":
    serve(partial(run, Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
