"""How long a forget takes in a large pool, and whether salts take memory, on a GPU.

The model is as narrow as can be, so that the time is the host's. Arguments are vLLM's engine flags.

With `--offloaded CONNECTOR`, it measures how long other tenants' tokens wait while a server forgets
the blocks in that connector's pool. The model then has the shape of a 1B, for 512 KiB a block.
"""

import argparse
import asyncio
import gc
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

import kvscrub
from kvscrub.harness.engine_flags import read_flags
from kvscrub.harness.engine_process import running_engine
from kvscrub.harness.isolation import local_environment
from kvscrub.harness.job import Job

BLOCK_SIZE, BYTES_PER_BLOCK, BATCH = 16, 8192, 100
FORGOTTEN_BLOCKS, PROMPT_BLOCKS = 10_000, 50
OTHER_TENANTS, ROUNDS, QUIET_SECONDS = 4, 3, 1


def describe_model(job: Job, tiny: bool = True) -> dict[str, Any]:
    from kvscrub.bench.models import dense_config

    folder = Path(job["scratch"], "model")
    dense_config(tiny=tiny).save_pretrained(folder)
    return {"model": str(folder), "load_format": "dummy"}


def allocate_and_release(llm: Any, prompts: list[tuple[str, list[int]]]) -> None:
    """Schedule each salt's prompt, which hashes its blocks, and abort it before the model runs."""
    from vllm import SamplingParams
    from vllm.v1.request import Request, RequestStatus

    core, sampling = llm.llm_engine.engine_core.engine_core, SamplingParams(max_tokens=1)
    scheduler, hasher = core.scheduler, core.request_block_hasher
    for name, (salt, tokens) in enumerate(prompts):
        scheduler.add_request(
            Request(str(name), tokens, sampling, None, cache_salt=salt, block_hasher=hasher)
        )
    assert len(scheduler.schedule().scheduled_new_reqs) == len(prompts)
    scheduler.finish_requests(list(scheduler.requests), RequestStatus.FINISHED_ABORTED)
    scheduler.schedule()


def memory_by_salts(llm: Any, salts: int, blocks: int) -> Iterator[str]:
    """Each salt takes so many blocks that the first quarter of the salts fills the pool."""
    prompt = [1] * BLOCK_SIZE * -(-4 * blocks // salts)
    yield "| Salts so far | Cached blocks | The process's memory |\n|--:|--:|--:|"
    for end in range(BATCH, salts + 1, BATCH):
        allocate_and_release(
            llm, [(f"salt {number}", prompt) for number in range(end - BATCH, end)]
        )
        if end % (salts // 4) == 0:
            gc.collect()
            cached, memory = kvscrub.status(llm)[0]["cached_blocks"], psutil.Process().memory_info()
            yield f"| {end:,} | {cached:,} | {memory.rss / 2**20:,.1f} MiB |"


def time_to_forget(llm: Any) -> str:
    milliseconds = []
    for salt in map(str, range(11)):
        for first in range(FORGOTTEN_BLOCKS // PROMPT_BLOCKS):
            allocate_and_release(llm, [(salt, [first] * BLOCK_SIZE * PROMPT_BLOCKS)])
        receipt = kvscrub.forget(llm, salt)
        assert receipt["blocks"] == FORGOTTEN_BLOCKS
        milliseconds.append(receipt["seconds"] * 1000)
    return (
        f"\nForgetting {FORGOTTEN_BLOCKS:,} blocks takes {statistics.median(milliseconds):.1f} ms "
        f"({min(milliseconds):.1f} to {max(milliseconds):.1f})."
    )


async def generate(llm: Any, salt: str, prompt: list[int], tokens: int, times: list[float]) -> None:
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    sampling = SamplingParams(
        max_tokens=tokens, ignore_eos=True, temperature=0, output_kind=RequestOutputKind.DELTA
    )
    request = {"prompt_token_ids": prompt, "cache_salt": salt}
    async for _ in llm.generate(request, sampling, f"{salt} {prompt[0]}"):
        times.append(time.monotonic())


def gaps_between(times: list[float], start: float, end: float) -> list[float]:
    return [1000 * (b - a) for a, b in pairwise(times) if b > start and a < end]


async def forget_while_others_decode(llm: Any, number: int, blocks: int) -> str:
    salt, times = f"leaves {number}", list[float]()
    prompts = [[i] * (BLOCK_SIZE * PROMPT_BLOCKS + 1) for i in range(blocks // PROMPT_BLOCKS)]
    await asyncio.gather(*(generate(llm, salt, prompt, 2, []) for prompt in prompts))
    most_tokens = llm.model_config.max_model_len - 1
    others = [
        asyncio.create_task(generate(llm, f"stays {number}", [i], most_tokens, [] if i else times))
        for i in range(OTHER_TENANTS)
    ]
    while len(times) < 10:
        await asyncio.sleep(0.1)
    quiet = time.monotonic()
    await asyncio.sleep(QUIET_SECONDS)
    start = time.monotonic()
    receipt = await kvscrub.forget_async(llm, salt)
    end = time.monotonic()
    while times[-1] < end:
        assert not others[0].done(), "the other tenants ended before the forget did"
        await asyncio.sleep(0.1)
    await kvscrub.forget_async(llm, f"stays {number}", abort=True)
    await asyncio.gather(*others)
    before, during = gaps_between(times, quiet, start)[:-1], gaps_between(times, start, end)
    step = statistics.median(before)
    return (
        f"| {receipt['offloaded_blocks']:,} | {receipt['files']:,} | {end - start:.2f} s "
        f"| {step:.1f} ms | {max(before):.1f} ms | {statistics.median(during):.1f} ms "
        f"| {max(during):.1f} ms | {(sum(during) - step * len(during)):.1f} ms |"
    )


async def delay_of_others(arguments: argparse.Namespace, engine_flags: list[str]) -> list[str]:
    os.environ.update(local_environment({}))
    from vllm.v1.engine.async_llm import AsyncLLM

    with tempfile.TemporaryDirectory() as folder:
        extra: dict[str, object] = {"cpu_bytes_to_use": int(arguments.pool_gib * 2**30)}
        if arguments.files:
            tiers = [{"type": "fs", "root_dir": f"{folder}/files"}]
            extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": tiers}
        connector = {"kv_connector": arguments.offloaded, "kv_connector_extra_config": extra}
        flags = [
            f"--kv-transfer-config={json.dumps(connector | {'kv_role': 'kv_both'})}",
            f"--kv-cache-memory-bytes={2**30}",
            "--max-model-len=4096",
            f"--block-size={BLOCK_SIZE}",
            "--max-num-seqs=8",
            "--gpu-memory-utilization=0.2",
            "--enable-prefix-caching",
            "--enforce-eager",
        ]
        job = Job(engine_flags=flags + engine_flags, interpreted=False, scratch=folder)
        engine_arguments, _ = read_flags(job, partial(describe_model, tiny=False))
        llm = AsyncLLM.from_vllm_config(engine_arguments.create_engine_config())
        try:
            rows = [
                await forget_while_others_decode(llm, number, arguments.offloaded_blocks)
                for number in range(ROUNDS)
            ]
        finally:
            llm.shutdown()
    return [
        "| Offloaded blocks | Files | Forget | Step before | Longest before | Step during "
        "| Longest during | Total delay |",
        "|--:" * 8 + "|",
        *rows,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    parser.add_argument("--salts", type=int, default=1_000_000)
    parser.add_argument("--offloaded", choices=["OffloadingConnector", "SimpleCPUOffloadConnector"])
    parser.add_argument("--offloaded-blocks", type=int, default=FORGOTTEN_BLOCKS)
    parser.add_argument("--pool-gib", type=float, default=6)
    parser.add_argument("--files", action="store_true", help="add vLLM's file tier")
    arguments, engine_flags = parser.parse_known_args()
    if arguments.offloaded:
        print(*asyncio.run(delay_of_others(arguments, engine_flags)), sep="\n")
        return
    settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "KVSCRUB_RETENTION": "1h"}
    os.environ.update(local_environment({}) | settings)
    flags = [
        f"--num-gpu-blocks-override={arguments.blocks}",
        f"--kv-cache-memory-bytes={arguments.blocks * BYTES_PER_BLOCK}",
        "--max-model-len=1024",
        f"--block-size={BLOCK_SIZE}",
        f"--max-num-seqs={BATCH}",
        "--max-num-batched-tokens=32768",
        "--gpu-memory-utilization=0.1",
        "--enable-prefix-caching",
        "--enforce-eager",
    ]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(engine_flags=flags + engine_flags, interpreted=False, scratch=folder)
        with running_engine(job, describe_model, partial(print, file=sys.stderr)) as llm:
            lines = [*memory_by_salts(llm, arguments.salts, arguments.blocks), time_to_forget(llm)]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
