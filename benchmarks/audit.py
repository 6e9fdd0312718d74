"""How long an audit of a million blocks in 80 layers takes, on a GPU with 45 GB free.

The model is as narrow as can be, so that the time is the host's. Arguments are vLLM's engine flags.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import torch

import kvscrub
from kvscrub.harness.engine_process import running_engine
from kvscrub.harness.isolation import local_environment
from kvscrub.harness.job import Job

LAYERS, GROUPS, BLOCK_SIZE, PROMPT_TOKENS = 80, 4, 16, 1024


def describe_model(job: Job) -> dict[str, Any]:
    """Three layers in four have a window, so that four cache groups overlay the same bytes."""
    from kvscrub.bench.models import dense_config

    config, folder = dense_config(tiny=True), Path(job["scratch"], "model")
    kinds = ["sliding_attention"] * (GROUPS - 1) + ["full_attention"]
    config.update({"num_hidden_layers": LAYERS, "layer_types": kinds * (LAYERS // GROUPS)})
    config.update(
        {"head_dim": 32, "sliding_window": PROMPT_TOKENS, "max_position_embeddings": 2048}
    )
    config.save_pretrained(folder)
    return {"model": str(folder), "load_format": "dummy"}


def fill_cache(llm: Any, blocks: int) -> None:
    """Have the prefix cache keep about half of the blocks, and leave data in the other half."""
    from vllm import SamplingParams

    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    with torch.inference_mode():
        for layer in layers.values():
            layer.kv_cache.fill_(1)
    count = blocks // 2 // (GROUPS * PROMPT_TOKENS // BLOCK_SIZE)
    prompts = [
        {"prompt_token_ids": random.choices(range(999), k=PROMPT_TOKENS)} for _ in range(count)
    ]
    llm.generate(prompts, SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    arguments, engine_flags = parser.parse_known_args()
    os.environ.update(local_environment({}), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    flags = [
        f"--num-gpu-blocks-override={arguments.blocks}",
        f"--kv-cache-memory-bytes={1 << 30}",
        f"--block-size={BLOCK_SIZE}",
        "--gpu-memory-utilization=0.1",
        "--max-num-batched-tokens=32768",
        "--enable-prefix-caching",
        "--enforce-eager",
    ]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(engine_flags=flags + engine_flags, interpreted=False, scratch=folder)
        with running_engine(job, describe_model, partial(print, file=sys.stderr)) as llm:
            fill_cache(llm, arguments.blocks)
            free = sum(len(found["blocks"]) for found in kvscrub.audit(llm)["free_with_data"])
            seconds = timeit.repeat(partial(kvscrub.audit, llm), number=1, repeat=5)
    print(
        f"{arguments.blocks:,} blocks, of which {free:,} are free with data, in {LAYERS} layers: "
        f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
    )


if __name__ == "__main__":
    main()
