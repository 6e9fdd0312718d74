"""What kvscrub costs beside an offloading connector, on a GPU.

One engine runs passes with kvscrub's hooks and without them. Arguments are vLLM's engine flags.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import kvscrub
from kvscrub.bench.hooks import as_stock_vllm
from kvscrub.bench.pairs import run_rounds, share_cells
from kvscrub.bench.requests import greedy
from kvscrub.harness.engine_process import running_engine
from kvscrub.harness.isolation import local_environment
from kvscrub.harness.job import Job

Prompt = list[int]


class Load(NamedTuple):
    requests: int
    prompt_tokens: int
    answer_tokens: int
    rows: int
    """Fewer than the requests, so that loads are admitted while other requests run."""


LOAD = Load(requests=32, prompt_tokens=512, answer_tokens=16, rows=16)


def yield_to_transfer_threads(core: Any) -> None:
    """Sleep after a step with no forward pass, as a server's engine loop does.

    An in-process engine would spin, and keep a connector's copy thread from the GIL for seconds.
    """
    post_step = core.post_step

    def post_step_and_sleep(model_executed: bool) -> None:
        post_step(model_executed)
        if not model_executed and core.scheduler.has_requests():
            time.sleep(0.001)

    core.post_step = post_step_and_sleep


class Timing(NamedTuple):
    seconds: float
    first_tokens: list[float]
    """For each request that hit, the seconds from when it was sent."""


class Passes:
    """A stored prompt can hit only in the connector."""

    def __init__(self, llm: Any, load: Load) -> None:
        self._engine, self._load = llm.llm_engine, load
        self._random, self._names = random.Random(str(load)), map(str, itertools.count())
        self._stored = [self._new_prompt() for _ in range(load.requests // 2)]
        self._run(self._stored, load.answer_tokens, expected_hits=0)
        self.settle()

    def half_hits(self) -> Timing:
        prompts = [prompt for hit in self._stored for prompt in (hit, self._new_prompt())]
        return self._run(prompts, self._load.answer_tokens, expected_hits=len(self._stored))

    def one_hit(self, busy_rows: int) -> Timing:
        others = [self._add(self._new_prompt()[:8], 200) for _ in range(busy_rows)]
        for _ in range(3 if others else 0):
            self._engine.step()
        timing = self._run(self._stored[:1], 1, expected_hits=1)
        self._engine.abort_request(others)
        return timing

    def load_all(self) -> None:
        """kvscrub drops its checksums between passes, and a load without one is not compared."""
        self._run(self._stored, 1, expected_hits=len(self._stored))
        self.settle()

    def settle(self) -> None:
        """Let the stores end, and empty the local prefix cache."""
        core = self._engine.engine_core.engine_core
        while core.scheduler.has_requests() or core.batch_queue or not self._drop_hashes(core):
            self._engine.step()

    def _drop_hashes(self, core: Any) -> bool:
        return bool(core.scheduler.kv_cache_manager.block_pool.reset_prefix_cache())

    def _new_prompt(self) -> Prompt:
        # One token past a block's end, since a hit never covers the last token.
        return self._random.choices(range(9, 999), k=self._load.prompt_tokens + 1)

    def _add(self, prompt: Prompt, tokens: int) -> str:
        name = next(self._names)
        self._engine.add_request(name, {"prompt_token_ids": prompt}, greedy(tokens))
        return name

    def _run(self, prompts: list[Prompt], tokens: int, expected_hits: int) -> Timing:
        """Send each prompt when a row is free, as `vllm bench serve --max-concurrency` does."""
        unsent = deque(prompts)
        sent_at: dict[str, float] = {}
        first_tokens: dict[str, float] = {}
        start = time.perf_counter()
        while unsent or sent_at:
            while unsent and len(sent_at) < self._load.rows:
                now = time.perf_counter()
                sent_at[self._add(unsent.popleft(), tokens)] = now
            for output in self._engine.step():
                if (name := output.request_id) in sent_at:
                    if output.num_cached_tokens:
                        first_tokens.setdefault(name, time.perf_counter() - sent_at[name])
                    if output.finished:
                        del sent_at[name]
        assert len(first_tokens) == expected_hits, f"{len(first_tokens)} prompts hit"
        return Timing(time.perf_counter() - start, list(first_tokens.values()))


Pairs = list[tuple[Timing, Timing]]


def pairs_of(llm: Any, passes: Passes, run: Callable[[], Timing], seconds: float) -> Pairs:
    """Return the timings without and with kvscrub, for each pair of passes."""

    def run_pass(has_hooks: bool) -> Timing:
        before = kvscrub.status(llm)[0]["blocks_cleared"]
        with nullcontext() if has_hooks else as_stock_vllm(llm):
            passes.load_all()
            timing = run()
            passes.settle()
        assert (kvscrub.status(llm)[0]["blocks_cleared"] > before) == has_hooks
        return timing

    variants = {"stock": partial(run_pass, False), "ours": partial(run_pass, True)}
    return [(one["stock"], one["ours"]) for one in run_rounds(variants, seconds)]


def speed_cells(pairs: Pairs, tokens: int) -> str:
    speed = tokens / statistics.median(stock.seconds for stock, _ in pairs)
    return f"{speed:,.0f} | {share_cells([stock.seconds / ours.seconds for stock, ours in pairs])}"


def first_token_cells(pairs: Pairs) -> str:
    waits = [[statistics.mean(timing.first_tokens) for timing in pair] for pair in pairs]
    wait_ms = statistics.median(stock for stock, _ in waits) * 1000
    return f"{wait_ms:.1f} ms | {share_cells([ours / stock for stock, ours in waits])}"


def measure(llm: Any, seconds: float) -> Iterator[tuple[str, str]]:
    passes = Passes(llm, LOAD)
    pairs = pairs_of(llm, passes, passes.half_hits, seconds)
    yield "Half hits: tokens per second", speed_cells(pairs, LOAD.requests * LOAD.answer_tokens)
    yield "Half hits: first token of a hit", first_token_cells(pairs)
    for name, rows, share in [("idle", 0, 0.15), ("busy", LOAD.rows // 2, 0.3)]:
        pairs = pairs_of(llm, passes, partial(passes.one_hit, rows), seconds * share)
        yield f"One hit, {name} engine: first token", first_token_cells(pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--connector", default="OffloadingConnector")
    parser.add_argument("--seconds", type=float, default=25, help="for the load of half hits")
    arguments, engine_flags = parser.parse_known_args()
    os.environ.update(local_environment({}), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from kvscrub.bench.models import describe_model

    transfer = {
        "kv_connector": arguments.connector,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 2 << 30},
    }
    flags = [
        f"--kv-transfer-config={json.dumps(transfer)}",
        f"--max-num-seqs={LOAD.rows}",
        f"--kv-cache-memory-bytes={2 << 30}",
        "--gpu-memory-utilization=0.1",
        "--enable-prefix-caching",
        f"--max-model-len={LOAD.prompt_tokens + 256}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(engine_flags=flags + engine_flags, interpreted=False, scratch=folder)
        describe = partial(describe_model, "1b", Path(folder))
        with running_engine(job, describe, partial(print, file=sys.stderr)) as llm:
            yield_to_transfer_threads(llm.llm_engine.engine_core.engine_core)
            rows = list(measure(llm, arguments.seconds))
    print("| Connector | Measure | Stock | With kvscrub | 95% interval | Pairs |")
    print("|---|---|--:|--:|--:|--:|")
    for name, row in rows:
        print(f"| `{arguments.connector}` | {name} | {row} |")


if __name__ == "__main__":
    main()
