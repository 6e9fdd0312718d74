"""What salts and `KVSCRUB_RETENTION` cost in tokens per second, on a GPU.

One engine runs passes with each set of kvscrub's hooks. Arguments are vLLM's engine flags.
"""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import kvscrub
from kvscrub.bench.hooks import Hooks, engine_hooks
from kvscrub.bench.pairs import run_rounds, share_cells
from kvscrub.bench.requests import greedy
from kvscrub.harness.engine_process import running_engine
from kvscrub.harness.isolation import local_environment
from kvscrub.harness.job import Job
from kvscrub.plugin.engine.cached_blocks import AGES
from kvscrub.plugin.engine.forget import FORGETTER
from kvscrub.plugin.engine.retention import Retention

ROWS, PROMPT_TOKENS, STEPS_PER_REQUEST, REQUESTS_PER_PASS = 64, 256, 2, 16
STOCK, DEFAULT = "stock", "the default mode"
LONG, SHORT = "retention, and no block expires", "retention, and every block expires"
RETENTION_SECONDS = {LONG: 3600, SHORT: 0.001}

_names = map(str, itertools.count())


def seconds_for_requests(llm: Any, count: int, rows: int) -> float:
    """Keep up a steady load, in which each request has its own salt and ends as another starts."""
    engine, prompt = llm.llm_engine, random.choices(range(9, 999), k=PROMPT_TOKENS)
    sampling = greedy(rows * STEPS_PER_REQUEST)
    start = time.perf_counter()
    for name in itertools.islice(_names, count):
        engine.add_request(name, {"prompt_token_ids": prompt, "cache_salt": name}, sampling)
        for _ in range(STEPS_PER_REQUEST):
            engine.step()
    return time.perf_counter() - start


def measure(llm: Any, seconds: float, rows: int, requests: int) -> Iterator[str]:
    core = llm.llm_engine.engine_core.engine_core
    pool = core.scheduler.kv_cache_manager.block_pool
    # This fills the rows, and the first salt adds hooks.
    seconds_for_requests(llm, rows, rows)
    # The load never ends, so `as_stock_vllm` cannot serve. vLLM zeroes nothing for a dense model.
    runner_hooks = Hooks(core.model_executor.driver_worker.worker.model_runner)
    on_runner = runner_hooks.installed()
    hooks, ages, clearer = engine_hooks(llm), AGES.get(core), FORGETTER.get(core)._clearer
    installed, on_release = {STOCK: {}, DEFAULT: hooks.installed()}, {}
    clearer.enable_free_mode(core)
    free_mode = hooks.installed()
    for name, limit in RETENTION_SECONDS.items():
        hooks.install(free_mode)
        Retention(core, limit, ages, clearer, flushers=[])
        installed[name], on_release[name] = hooks.installed(), ages.on_release

    def run_pass(variant: str) -> float:
        hooks.install(installed[variant])
        runner_hooks.install({} if variant == STOCK else on_runner)
        ages.on_release = on_release.get(variant)
        elapsed = seconds_for_requests(llm, requests, rows)
        # vLLM evicts every block once, on reuse if not before. Charge the pass that left it.
        left = {block.block_id for block in pool.blocks if block.block_hash and not block.ref_cnt}
        if variant != SHORT:
            ages._note_evicted(left)
        start = time.perf_counter()
        type(pool).evict_blocks(pool, left)
        return elapsed + time.perf_counter() - start

    rounds = run_rounds({name: partial(run_pass, name) for name in installed}, seconds)
    yield "| With | Beside | Tokens per second | 95% interval | Rounds |\n|---|---|--:|--:|--:|"
    for ours, peer in [(DEFAULT, STOCK), (LONG, DEFAULT), (SHORT, DEFAULT), (SHORT, STOCK)]:
        yield f"| {ours} | {peer} | {share_cells([one[peer] / one[ours] for one in rounds])} |"

    step = statistics.median(one[STOCK] for one in rounds) / requests / STEPS_PER_REQUEST
    expired = kvscrub.status(llm)[0]["cleared_by_cause"]["retention"]["blocks"]
    yield f"\nA step of stock vLLM takes {step * 1e3:.2f} ms."
    yield f"{expired / (len(rounds) + 1) / requests:.1f} blocks of each request expire."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=60)
    arguments, engine_flags = parser.parse_known_args()
    os.environ.update(local_environment({}), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from kvscrub.bench.models import describe_model

    flags = [
        f"--max-num-seqs={2 * ROWS}",
        f"--kv-cache-memory-bytes={8 << 30}",
        "--gpu-memory-utilization=0.2",
        "--enable-prefix-caching",
    ]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(engine_flags=flags + engine_flags, interpreted=False, scratch=folder)
        describe = partial(describe_model, "dense", Path(folder))
        with running_engine(job, describe, partial(print, file=sys.stderr)) as llm:
            lines = list(measure(llm, arguments.seconds, ROWS, REQUESTS_PER_PASS))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
