"""What each engine of `kvscrub bench --end-to-end` runs.

Its arguments are a folder that all the engines share, a model's shape, and the seconds for a load.
"""

import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, TypedDict

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.bench.hooks import as_stock_vllm, core_of, forget_checksums, step_until_idle
from kvscrub.bench.pairs import run_rounds
from kvscrub.bench.requests import Prompts, greedy, random_prompts, seconds_to_answer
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


HITS = "hits"
"""The load whose prompts are in the prefix cache, all but their last token."""
LOADS = {
    "one user": Load(requests=1, prompt_tokens=64, answer_tokens=48),
    "decode": Load(requests=128, prompt_tokens=64, answer_tokens=48),
    "prefill": Load(requests=8, prompt_tokens=2040, answer_tokens=1),
    HITS: Load(requests=8, prompt_tokens=4001, answer_tokens=16),
}
INTERPRETED_LOADS = {
    "one user": Load(requests=1, prompt_tokens=4, answer_tokens=2),
    "decode": Load(requests=2, prompt_tokens=4, answer_tokens=2),
    "prefill": Load(requests=1, prompt_tokens=8, answer_tokens=1),
    HITS: Load(requests=1, prompt_tokens=17, answer_tokens=3),
}


def run(folder: Path, shape: str, seconds: float, job: Job, report: Report) -> Run:
    from kvscrub.bench.models import describe_model

    with running_engine(job, partial(describe_model, shape, folder), report) as llm:
        # A pipeline stage can have no cache.
        worker = max(status(llm), key=itemgetter("bytes_per_block"))
        if not worker["bytes_per_block"]:
            reason = "; ".join(worker["limits"]) or "it has no block to clear"
            raise InvalidValueError(f"kvscrub has no cost to measure here, because {reason}")
        wanted = INTERPRETED_LOADS if job["interpreted"] else LOADS
        loads = {name: _fit_to_model(llm, load) for name, load in wanted.items()}
        cached, pairs = _cache_prompts(llm, loads[HITS]), {}
        for name, load in loads.items():
            if name == HITS and not cached:
                report(f"leaving out the load named {name}, because its prompts do not hit")
                continue
            report(f"timing the load named {name}")
            passes = {
                side: partial(time_pass, llm, load, side, cached, name == HITS) for side in SIDES
            }
            pairs[name] = Pairs(load=load, tokens_per_s=run_rounds(passes, seconds))
        return Run(model=llm.llm_engine.model_config.model, pairs=pairs)


def _fit_to_model(llm: Any, load: Load) -> Load:
    longest: int = llm.llm_engine.model_config.max_model_len - load["answer_tokens"]
    return load | {"prompt_tokens": min(load["prompt_tokens"], longest)}


def _cache_prompts(llm: Any, load: Load) -> Prompts | None:
    """Return prompts that the prefix cache has, or None if it does not keep them all."""
    prompts = random_prompts(llm, load["requests"], load["prompt_tokens"])
    llm.generate(prompts, greedy(1), use_tqdm=False)
    outputs = llm.generate(prompts, greedy(1), use_tqdm=False)
    step_until_idle(llm)
    return prompts if all(output.num_cached_tokens for output in outputs) else None


def time_pass(
    llm: Any, load: Load, side: str, cached: Prompts | None = None, has_hits: bool = False
) -> float:
    """Return the answers' tokens per second, or the prompts' if an answer is one token."""
    # This also ends the last pass's checks, which must not count for this one.
    forget_checksums(llm)
    before = _count_work(llm)
    with as_stock_vllm(llm) if side == "stock" else nullcontext():
        if cached:
            # The switch between the sides drops all checksums. Take these again in every load,
            # so that the background check has as much to read as its share of time allows.
            llm.generate(cached, greedy(1), use_tqdm=False)
            step_until_idle(llm)
        new_prompts = partial(random_prompts, llm, load["requests"], load["prompt_tokens"])
        prompts = cached if cached and has_hits else new_prompts()
        seconds = seconds_to_answer(llm, prompts, load["answer_tokens"])
        step_until_idle(llm)
    _check_work(llm, load, side, _count_work(llm) - before, has_hits)
    counted = load["answer_tokens"] if load["answer_tokens"] > 1 else load["prompt_tokens"]
    return load["requests"] * counted / seconds


def _count_work(llm: Any) -> Counter[str]:
    """Count the blocks that are cleared, corrupt, and verified on each occasion."""
    workers = status(llm)
    counts = Counter(workers[0]["verified_blocks"])
    counts["corrupt"] = sum(workers[0]["corrupt_blocks"].values())
    counts["cleared"] = sum(worker["blocks_cleared"] for worker in workers)
    return counts


def _check_work(llm: Any, load: Load, side: str, work: Counter[str], has_hits: bool) -> None:
    """kvscrub must do all of its work in its own passes, and none in the others."""
    if side == "stock":
        is_as_expected = not work
    else:
        expected = {"cleared"}
        if status(llm)[0]["verify"] == "on":
            # A block is verified only if it was full, and so had a checksum, in an earlier step.
            fills_block = load["prompt_tokens"] >= core_of(llm).scheduler.block_size
            expected |= {"finish"} if fills_block and load["answer_tokens"] > 2 else set()
            expected |= {"hit"} if has_hits else set()
        is_as_expected = expected <= work.keys() and not work["corrupt"]
    if not is_as_expected:
        raise KVScrubError(
            f"kvscrub counted these blocks in a pass of the {side} side: {dict(work)}"
        )


if __name__ == "__main__":
    serve(partial(run, Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
