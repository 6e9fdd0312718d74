"""What kvscrub costs the engine core's thread: in each step, and in its two largest bursts of work.

The engine, the scheduler, the cache and the calls to the worker are real. The worker answers each
step and each read of blocks at once, and runs no model, so this needs no GPU.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import kvscrub
from kvscrub.bench.hooks import as_stock_vllm, core_of
from kvscrub.bench.pairs import run_rounds
from kvscrub.bench.requests import greedy
from kvscrub.harness.engine_process import running_engine
from kvscrub.harness.interpreter import interpreter_environment
from kvscrub.harness.isolation import local_environment
from kvscrub.harness.job import Job
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.checksums import Readings

BLOCK_TOKENS, STEPS_PER_PASS, SECONDS_PER_ROW = 16, 96, 5
SETTINGS = {
    "default": {},
    "`KVSCRUB_VERIFY=off`": {"KVSCRUB_VERIFY": "off"},
    "`KVSCRUB_VERIFY=off KVSCRUB_ON_NAN=off`": {"KVSCRUB_VERIFY": "off", "KVSCRUB_ON_NAN": "off"},
    "`KVSCRUB_RETENTION=1h`": {"KVSCRUB_RETENTION": "1h"},
}
SHARED_TOKENS, SHARING_REQUESTS = 8192, 4096
EXPIRING_BLOCKS, RETENTION_SECONDS, BLOCKS_PER_PROMPT = 500_000, 60, 500

_names = map(str, itertools.count())


class Engine:
    """An in-process engine, stepped as its busy loop would."""

    def __init__(self, llm: Any) -> None:
        self.llm, self.core = llm, core_of(llm)
        self.pool = self.core.scheduler.kv_cache_manager.block_pool
        self.gives_nan = False
        self._step: Any = None
        wrapper = self.core.model_executor.driver_worker
        setattr(wrapper, worker_calls.read_blocks.method, self._read_blocks)
        worker = wrapper.worker
        worker.execute_model, worker.sample_tokens = self._execute, self._sample
        self.layers = worker.vllm_config.compilation_config.static_forward_context.values()

    def add(self, prompt: list[int], tokens: int, salt: str | None = None) -> None:
        from vllm.v1.request import Request

        arguments = next(_names), prompt, greedy(tokens), None
        hasher = self.core.request_block_hasher
        self.core.add_request(Request(*arguments, cache_salt=salt, block_hasher=hasher))

    def step(self) -> float:
        """Return the seconds that it took."""
        start = time.perf_counter()
        self.core.scheduler.has_requests()
        _, has_run_model = self.core.step_fn()
        self.core.post_step(has_run_model)
        return time.perf_counter() - start

    def finish(self) -> None:
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            self.step()

    def _execute(self, step: Any) -> Any:
        self._step = step
        return None if step.total_num_scheduled_tokens else self._sample(None)

    def _read_blocks(self, blocks_by_group: dict[int, Any], is_queued: bool) -> Readings:
        count = sum(map(len, blocks_by_group.values()))
        return Readings(np.ones(count, np.int64), np.zeros(count, np.bool_), 0, 0)

    def _sample(self, grammar: object) -> Any:
        from vllm.v1.outputs import ModelRunnerOutput

        names, requests = list(self._step.num_scheduled_tokens), self.core.scheduler.requests
        return ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=[[] if requests[name].is_prefill_chunk else [7] for name in names],
            num_nans_in_logits=dict.fromkeys(names, 1) if self.gives_nan else None,
        )


@contextmanager
def start_engine(settings: dict[str, str], blocks: int, rows: int, tokens: int) -> Iterator[Engine]:
    def describe_model(job: Job) -> dict[str, Any]:
        from transformers import LlamaConfig

        sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 1024}
        config = LlamaConfig(
            num_hidden_layers=1, num_attention_heads=1, max_position_embeddings=tokens, **sizes
        )
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(Path(job["scratch"], "model"))
        return {"model": str(Path(job["scratch"], "model"))}

    flags = [
        "--load-format=dummy",
        "--enable-prefix-caching",
        "--no-async-scheduling",
        f"--block-size={BLOCK_TOKENS}",
        f"--num-gpu-blocks-override={blocks}",
        f"--max-num-seqs={rows}",
        f"--max-model-len={tokens}",
        f"--max-num-batched-tokens={max(tokens, rows * BLOCK_TOKENS)}",
    ]
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, settings):
        job = Job(engine_flags=flags, interpreted=True, scratch=folder)
        with running_engine(job, describe_model, lambda progress: None) as llm:
            yield Engine(llm)


def time_steps(engine: Engine, rows: int, salted: bool, stock: bool) -> list[float]:
    """Return the median time of the decode steps that allocate nothing, and of the others."""
    times: dict[bool, list[float]] = {False: [], True: []}
    with as_stock_vllm(engine.llm) if stock else nullcontext():
        for row in range(rows):
            engine.add([row] * 8, STEPS_PER_PASS + 8, salt=str(row) if salted else None)
        for _ in range(4):
            engine.step()
        for _ in range(STEPS_PER_PASS):
            num_free = engine.pool.get_num_free_blocks()
            seconds = engine.step()
            times[engine.pool.get_num_free_blocks() < num_free].append(seconds)
        engine.finish()
    return [statistics.median(one) for one in times.values()]


def measure_steps() -> Iterator[str]:
    yield "| Setting | Requests | Salts | No new block | kvscrub adds | New blocks | kvscrub adds |"
    yield "|---|--:|---|--:|--:|--:|--:|"
    for name, settings in SETTINGS.items():
        with start_engine(settings, blocks=2048, rows=64, tokens=256) as engine:
            # The passes with salts come last, because an engine that has seen one keeps tenants.
            for salted, rows in itertools.product([False, True], [1, 64]):
                run = partial(time_steps, engine, rows, salted)
                sides = {"stock": partial(run, True), "ours": partial(run, False)}
                rounds, cells = run_rounds(sides, SECONDS_PER_ROW), []
                for kind in range(2):
                    stock = statistics.median(one["stock"][kind] for one in rounds)
                    added = statistics.median(r["ours"][kind] - r["stock"][kind] for r in rounds)
                    cells += [f"{stock * 1e6:.0f} µs", f"{added * 1e6:+.1f} µs"]
                yield f"| {name} | {rows} | {'yes' if salted else 'no'} | {' | '.join(cells)} |"


def measure_shared_nan() -> Iterator[str]:
    prefix = [token % 1000 for token in range(SHARED_TOKENS)]
    sizes = 4 * SHARING_REQUESTS, SHARING_REQUESTS, SHARED_TOKENS + 64
    with start_engine({"KVSCRUB_ON_NAN": "recover"}, *sizes) as engine:
        scheduler = engine.core.scheduler
        for request in range(SHARING_REQUESTS):
            engine.add([*prefix, request % 1000], 32)

        def fill_batch() -> float:
            """Return the time of a step that is no different from stock vLLM's."""
            while len(scheduler.running) < SHARING_REQUESTS:
                engine.step()
            return statistics.median(engine.step() for _ in range(5))

        def step_with_nan() -> float:
            (table,) = scheduler.kv_cache_manager.get_block_ids(scheduler.running[0].request_id)
            with torch.inference_mode():
                for layer in engine.layers:
                    layer.kv_cache[table[3]] = torch.nan
            engine.gives_nan = True
            seconds = engine.step()
            engine.gives_nan = False
            return seconds

        usual = fill_batch()
        stall = step_with_nan() - usual
        admission = engine.step() - usual
        # Tracing slows every allocation, so take the memory from a second NaN.
        fill_batch()
        tracemalloc.start()
        step_with_nan()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        fill_batch()
        recovered = kvscrub.status(engine.llm)[0]["nan_requests"]["recovered"]
    yield (
        f"A NaN in {SHARED_TOKENS} tokens that {SHARING_REQUESTS} requests share stalls the engine "
        f"for {stall:.2f} s, and takes {peak / 2**20:.0f} MiB. {recovered // 2} of them "
        f"recover. vLLM then takes {admission:.2f} s to admit them again."
    )


def measure_expiry() -> Iterator[str]:
    tokens = BLOCKS_PER_PROMPT * BLOCK_TOKENS + 1
    settings = {"KVSCRUB_RETENTION": str(RETENTION_SECONDS)}
    with start_engine(settings, EXPIRING_BLOCKS + 64, rows=4, tokens=tokens + 1) as engine:
        start = time.monotonic()
        # The second pass hits every block.
        for _, prompt in itertools.product(range(2), range(EXPIRING_BLOCKS // BLOCKS_PER_PROMPT)):
            engine.add([prompt] * tokens, 1)
            engine.finish()
        assert time.monotonic() - start < RETENTION_SECONDS, "Some blocks have expired early."
        # Look once when the first releases are due but the hits are not, and then when all are.
        longest, total = 0.0, 0.0
        for due in ((start + time.monotonic()) / 2, time.monotonic() + 1):
            time.sleep(due + RETENTION_SECONDS - time.monotonic())
            steps = [engine.step() for _ in range(EXPIRING_BLOCKS // 5000)]
            longest, total = max(longest, *steps), total + sum(steps)
        cleared = kvscrub.status(engine.llm)[0]["cleared_by_cause"]["retention"]["blocks"]
    yield (
        f"{cleared} blocks that expire at once take {total:.1f} s to evict and zero, and delay no "
        f"step by more than {longest * 1e3:.0f} ms."
    )


MEASUREMENTS = {"steps": measure_steps, "nan": measure_shared_nan, "expiry": measure_expiry}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(local_environment(interpreter_environment({}, Path(scratch))))
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", KVSCRUB_BACKEND="torch")
        # As with the back ends for GPUs, where that is the default.
        os.environ["KVSCRUB_VERIFY"] = "on"
        sys.path.append(os.environ["PYTHONPATH"])
        print(*MEASUREMENTS[arguments.measurement](), sep="\n")


if __name__ == "__main__":
    main()
