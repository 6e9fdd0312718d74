"""What `KVSCRUB_ON_NAN` costs on a GPU while nothing is wrong, beside vLLM's own count of NaNs.

Checksums are off, and it needs the V2 model runner. Arguments are vLLM's engine flags.
"""

import argparse
import os
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any, TypeAlias

from kvscrub.bench.hooks import core_of, step_until_idle
from kvscrub.bench.pairs import run_rounds, share_cells
from kvscrub.bench.requests import greedy, random_prompts, seconds_to_answer
from kvscrub.harness.engine_process import running_engine
from kvscrub.harness.isolation import local_environment
from kvscrub.harness.job import Job
from kvscrub.plugin.engine.startup import SCRUBBER
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.patching import replaced
from kvscrub.plugin.worker.state import STATE

VOCABULARY = 128_000
ROWS, STEPS_PER_PASS, ANSWER_TOKENS = (1, 128), 8, 500
# The number of prompts, the tokens in each, and the tokens of each answer.
ONE_USER, LONG_PROMPTS = (1, 64, 48), (8, 2040, 1)
SEARCHED_BLOCKS = 64
OFF, OURS, VLLMS = "off", "`KVSCRUB_ON_NAN=recover`", "`VLLM_COMPUTE_NANS_IN_LOGITS=1`"
NO_GRAPHS = "The same, without its graphs"

Pass: TypeAlias = Callable[[str], float]
"""Takes a variant, and returns the seconds for a step or for a batch of prompts."""


@contextmanager
def running_as(llm: Any, variant: str) -> Iterator[None]:
    """Steps may be in flight at either end. The zeroing of new blocks stays on in every variant."""
    core = core_of(llm)
    runner = core.model_executor.driver_worker.worker.model_runner
    model = runner.model
    originals = [
        (SCRUBBER.get(core), "recovery", None),
        # With checksums off, all that these two do is to search a prefill's blocks for NaN.
        (SCRUBBER.get(core), "checker", None),
        (SCRUBBER.get(core), "verifier", None),
        (runner, "sample_tokens", MethodType(type(runner).sample_tokens, runner)),
        (model, "compute_logits", MethodType(type(model).compute_logits, model)),
    ]
    with ExitStack() as changes:
        changes.enter_context(replaced(runner.sampler, "compute_nans", variant == VLLMS))
        if variant == NO_GRAPHS:
            check = STATE.get(core.model_executor.driver_worker).logits_check
            changes.enter_context(replaced(check, "graphs", None))
        for owner, name, original in originals if variant in (OFF, VLLMS) else ():
            changes.enter_context(replaced(owner, name, original))
        yield


@contextmanager
def decoding(llm: Any, rows: int) -> Iterator[Pass]:
    """One batch goes on through many passes, so that a pass can be short and has no prefill."""
    engine, names, steps_left = llm.llm_engine, list(map(str, range(rows))), 0

    def end_batch() -> None:
        engine.abort_request(names)
        step_until_idle(llm)

    def run_pass(variant: str) -> float:
        nonlocal steps_left
        if steps_left < 2 * STEPS_PER_PASS:
            with running_as(llm, OFF):
                end_batch()
                for row, name in enumerate(names):
                    engine.add_request(name, {"prompt_token_ids": [9 + row]}, greedy(ANSWER_TOKENS))
                engine.step()
            steps_left = ANSWER_TOKENS - 1
        steps_left -= 1 + STEPS_PER_PASS
        with running_as(llm, variant):
            # This one ends the step that the last variant left in flight.
            engine.step()
            return timeit.timeit(engine.step, "gc.enable()", number=STEPS_PER_PASS) / STEPS_PER_PASS

    yield run_pass
    with running_as(llm, OFF):
        end_batch()


def answering(llm: Any, sizes: tuple[int, int, int], is_cached: bool = False) -> Pass:
    count, prompt_tokens, answer_tokens = sizes
    draw = partial(random_prompts, llm, count, prompt_tokens)
    cached = draw()

    def run_pass(variant: str) -> float:
        prompts = cached if is_cached else draw()
        with running_as(llm, variant):
            seconds = seconds_to_answer(llm, prompts, answer_tokens)
            step_until_idle(llm)
        return seconds

    return run_pass


def compare(load: str, run_pass: Pass, checks: list[str], seconds: float) -> Iterator[str]:
    rounds = run_rounds({name: partial(run_pass, name) for name in (OFF, *checks)}, seconds)
    milliseconds = statistics.median(one[OFF] for one in rounds) * 1000
    for name in checks:
        shares = share_cells([one[OFF] / one[name] for one in rounds])
        yield f"| {load} | {milliseconds:.2f} ms | {name} | {shares} |"


def measure(llm: Any, seconds: float) -> Iterator[str]:
    yield "| Load | With neither | Check | Tokens per second | 95% interval | Rounds |"
    yield "|---|--:|---|--:|--:|--:|"
    for rows in ROWS:
        with decoding(llm, rows) as run_pass:
            checks = [OURS, NO_GRAPHS, VLLMS]
            yield from compare(f"A decode step of {rows}", run_pass, checks, seconds)
    yield from compare("One user's request", answering(llm, ONE_USER), [OURS], seconds / 4)
    for kind in ("new", "cached"):
        run_pass = answering(llm, LONG_PROMPTS, is_cached=kind == "cached")
        yield from compare(f"{LONG_PROMPTS[0]} {kind} prompts", run_pass, [OURS], seconds / 4)

    blocks = {0: list(range(1, 1 + SEARCHED_BLOCKS))}
    search = partial(call_workers, llm, worker_calls.find_nans, blocks)
    search_ms = statistics.median(timeit.repeat(search, number=1, repeat=11)) * 1000
    yield f"\nAfter a NaN, a search of {SEARCHED_BLOCKS} blocks takes {search_ms:.1f} ms."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=40, help="for each number of rows")
    arguments, engine_flags = parser.parse_known_args()
    settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "KVSCRUB_ON_NAN": "recover"}
    os.environ.update(local_environment({}) | settings, KVSCRUB_VERIFY="off")
    from kvscrub.bench.models import describe_model

    def describe(job: Job) -> dict[str, Any]:
        options = describe_model("1b", Path(job["scratch"]), job)
        return options | {"hf_overrides": options["hf_overrides"] | {"vocab_size": VOCABULARY}}

    flags = [
        f"--max-num-seqs={max(ROWS)}",
        f"--kv-cache-memory-bytes={4 << 30}",
        "--gpu-memory-utilization=0.1",
    ]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(engine_flags=flags + engine_flags, interpreted=False, scratch=folder)
        with running_engine(job, describe, partial(print, file=sys.stderr)) as llm:
            assert llm.llm_engine.model_config.get_vocab_size() == VOCABULARY
            lines = list(measure(llm, arguments.seconds))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
