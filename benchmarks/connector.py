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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pairs import run_rounds, share_cells

import kvscrub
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


@contextmanager
def without_hooks(llm: Any) -> Iterator[None]:
    """Take kvscrub's wrappers off. Stock vLLM zeroes nothing for a dense model."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    core = llm.llm_engine.engine_core.engine_core
    manager = core.scheduler.kv_cache_manager
    runner = core.model_executor.driver_worker.worker.model_runner
    owners = [core.scheduler, manager, manager.block_pool, core.scheduler.connector, runner]
    hooks = [
        (vars(owner), name, value)
        for owner in [*owners, get_kv_transfer_group()]
        for name, value in vars(owner).items()
        if getattr(value, "__module__", None) == "kvscrub.plugin.patching"
    ]
    for attributes, name, _ in hooks:
        del attributes[name]
    yield
    for attributes, name, value in hooks:
        attributes[name] = value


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


class Passes:
    """Each pass returns its seconds. A stored prompt can hit only in the connector."""

    def __init__(self, llm: Any, load: Load) -> None:
        self._llm, self._engine, self._load = llm, llm.llm_engine, load
        self._random, self._names = random.Random(str(load)), map(str, itertools.count())
        self._stored = [self._new_prompt() for _ in range(load.requests // 2)]
        self._wait_for([self._add(prompt, load.answer_tokens) for prompt in self._stored])
        self.settle()

    def half_hits(self) -> float:
        prompts = [prompt for hit in self._stored for prompt in (hit, self._new_prompt())]
        start = time.perf_counter()
        hits = self._wait_for([self._add(prompt, self._load.answer_tokens) for prompt in prompts])
        seconds = time.perf_counter() - start
        assert hits == len(self._stored), f"{hits} of {len(prompts)} prompts hit"
        return seconds

    def first_token(self, busy_rows: int) -> float:
        others = [self._add(self._new_prompt()[:8], 200) for _ in range(busy_rows)]
        for _ in range(3 if others else 0):
            self._engine.step()
        start = time.perf_counter()
        hits = self._wait_for([self._add(self._stored[0], 1)])
        seconds = time.perf_counter() - start
        assert hits == 1, "the prompt did not hit"
        self._engine.abort_request(others)
        return seconds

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
        from vllm import SamplingParams

        name = next(self._names)
        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        self._engine.add_request(name, {"prompt_token_ids": prompt}, greedy)
        return name

    def _wait_for(self, names: list[str]) -> int:
        """Return how many of these requests had a hit."""
        waiting, hits = set(names), 0
        while waiting:
            for output in self._engine.step():
                if output.finished and output.request_id in waiting:
                    waiting.remove(output.request_id)
                    hits += bool(output.num_cached_tokens)
        return hits


def pairs_of(llm: Any, passes: Passes, run: Callable[[], float], seconds: float) -> list[Any]:
    """Return the seconds without and with kvscrub, for each pair of passes."""

    def run_pass(has_hooks: bool) -> float:
        before = kvscrub.status(llm)[0]["blocks_cleared"]
        with nullcontext() if has_hooks else without_hooks(llm):
            seconds = run()
            passes.settle()
        assert (kvscrub.status(llm)[0]["blocks_cleared"] > before) == has_hooks
        return seconds

    variants = {"stock": partial(run_pass, False), "ours": partial(run_pass, True)}
    return [(one["stock"], one["ours"]) for one in run_rounds(variants, seconds)]


def cells(stock: str, ratios: list[float]) -> str:
    return f"{stock} | {share_cells(ratios)}"


def measure(llm: Any, loads: list[Load], seconds: float) -> Iterator[tuple[str, str]]:
    """Tokens per second are measured with the first load, and the first token with each."""
    load, passes = loads[0], Passes(llm, loads[0])
    pairs = pairs_of(llm, passes, passes.half_hits, seconds)
    speed = load.requests * load.answer_tokens / statistics.median(stock for stock, _ in pairs)
    yield "Tokens per second", cells(f"{speed:,.0f}", [stock / ours for stock, ours in pairs])
    for load in loads:
        passes = Passes(llm, load._replace(requests=2))
        for name, rows, share in [("idle", 0, 0.25), ("busy", load.rows // 2, 0.5)]:
            pairs = pairs_of(llm, passes, partial(passes.first_token, rows), seconds * share)
            wait = f"{statistics.median(stock for stock, _ in pairs) * 1000:.1f} ms"
            title = f"First token after {load.prompt_tokens:,} loaded, {name}"
            yield title, cells(wait, [ours / stock for stock, ours in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--connector", default="OffloadingConnector")
    parser.add_argument("--seconds", type=float, default=14, help="to measure tokens per second")
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[512, 2048])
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
        f"--max-model-len={max(arguments.prompt_tokens) + 256}",
        f"--hf-overrides={json.dumps({'max_position_embeddings': 1 << 16})}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(engine_flags=flags + engine_flags, interpreted=False, scratch=folder)
        describe = partial(describe_model, "dense", Path(folder))
        with running_engine(job, describe, partial(print, file=sys.stderr)) as llm:
            yield_to_transfer_threads(llm.llm_engine.engine_core.engine_core)
            loads = [LOAD._replace(prompt_tokens=tokens) for tokens in arguments.prompt_tokens]
            rows = list(measure(llm, loads, arguments.seconds))
    print("| Connector | Measure | Stock | With kvscrub | 95% interval | Pairs |")
    print("|---|---|--:|--:|--:|--:|")
    for name, row in rows:
        print(f"| `{arguments.connector}` | {name} | {row} |")


if __name__ == "__main__":
    main()
