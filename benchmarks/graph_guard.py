"""What the graph guard adds to an ordinary decode step, on a GPU and a release that needs it.

One engine takes turns with the guard and without it. The model has two small layers, so a step is
nearly all host time, and the guard's share is as large as it can be.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import kvscrub
from kvscrub.bench.requests import greedy
from kvscrub.harness.isolation import local_environment, rendezvous_through_files
from kvscrub.harness.tiny_model import mamba2_hybrid_config, save_random_model

BATCHES = (1, 16, 256)
ROUNDS = 20
STEPS = 10


def microseconds_per_step(llm: Any, rows: int) -> dict[str, list[float]]:
    engine = llm.llm_engine
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    variants = {"without": type(runner).execute_model.__get__(runner), "with": runner.execute_model}
    sampling = greedy((2 * ROUNDS + 2) * STEPS)
    for row in range(rows):
        engine.add_request(f"{rows}-{row}", {"prompt_token_ids": [5, 6]}, sampling)
    for _ in range(STEPS):
        engine.step()

    times: dict[str, list[float]] = {name: [] for name in variants}
    for round_number in range(ROUNDS):
        for name in sorted(variants, reverse=bool(round_number % 2)):
            runner.execute_model = variants[name]
            start = time.perf_counter()
            for _ in range(STEPS):
                engine.step()
            times[name].append((time.perf_counter() - start) / STEPS * 1e6)
    runner.execute_model = variants["with"]
    while engine.has_unfinished_requests():
        engine.step()
    return times


def summary(samples: list[float]) -> str:
    low, median, high = statistics.quantiles(samples)
    return f"{median:,.0f} ± {(high - low) / 2:.0f}"


def main() -> None:
    os.environ.update(local_environment({}), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        save_random_model(mamba2_hybrid_config(512), Path(folder))
        rendezvous_through_files(Path(folder))
        llm = vllm.LLM(
            folder,
            skip_tokenizer_init=True,
            max_num_seqs=max(BATCHES),
            kv_cache_memory_bytes=2 << 30,
            gpu_memory_utilization=0.1,
            attention_backend="TRITON_ATTN",
            compilation_config={
                "mode": 0,
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": list(BATCHES),
            },
        )
        if "graph_guard" not in kvscrub.status(llm)[0]["details"]:
            raise SystemExit(f"the guard is not needed on vLLM {vllm.__version__}")
        results = {rows: microseconds_per_step(llm, rows) for rows in BATCHES}

    print(f"{torch.cuda.get_device_name()}, vLLM {vllm.__version__}, torch {torch.__version__}")
    print("| Rows | Without the guard | With it |\n|--:|--:|--:|")
    for rows, times in results.items():
        print(f"| {rows} | {summary(times['without'])} | {summary(times['with'])} |")


if __name__ == "__main__":
    main()
