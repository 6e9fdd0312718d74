"""Times `zero_block_ids` beside vLLM 0.35's `KVBlockZeroer`, in one run on one NVIDIA GPU.

Prints a Markdown table. Exits 1 unless kvscrub completes sooner in every row.
"""

import random
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace

import torch
from timing import summarize, time_one_call
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.utils import KVBlockZeroer as StockZeroer

import kvscrub

Clear = Callable[[list[int]], None]
CALLS = 50


def separate(layers: int, rows: int, row_bytes: int) -> list[torch.Tensor]:
    return [torch.empty(rows, row_bytes, dtype=torch.uint8, device="cuda") for _ in range(layers)]


def packed(blocks: int, widths: list[int]) -> list[torch.Tensor]:
    (slab,) = separate(1, blocks, sum(widths))
    return list(slab.split(widths, dim=1))


GEOMETRIES: dict[str, tuple[int, Callable[[int], list[torch.Tensor]], list[int]]] = {
    "dense": (4096, lambda blocks: separate(32, blocks, 65_536), [1, 4, 32, 512, 2048]),
    "hybrid": (1024, lambda blocks: separate(12, blocks * 34, 32_768), [1, 256]),
    "packed": (8192, lambda blocks: packed(blocks, [37_376] * 62 + [1168] * 119), [1, 512, 6870]),
    "small": (16_384, lambda blocks: separate(24, blocks, 4096), [4096]),
}


def stock_zeroer(caches: list[torch.Tensor], num_blocks: int) -> StockZeroer:
    layers = {str(index): SimpleNamespace(kv_cache=cache) for index, cache in enumerate(caches)}
    spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.uint8)
    group = AttentionGroup(TritonAttentionBackend, list(layers), spec, 0)
    return StockZeroer(caches[0].device, [group], [16], layers, num_blocks)


def verify(clear: Clear, caches: list[torch.Tensor], num_blocks: int, count: int) -> None:
    block_ids = random.sample(range(num_blocks), count)
    expected = torch.ones(num_blocks, dtype=torch.uint8, device="cuda")
    expected[block_ids] = 0
    for cache in caches:
        cache.fill_(1)
    clear(block_ids)
    for cache in caches:
        blocks = cache.unflatten(0, (num_blocks, -1))
        if not blocks.amax((1, 2)).equal(expected) or not blocks.amin((1, 2)).equal(expected):
            sys.exit(f"{clear} did not clear exactly the blocks that it was given")


def time_fresh_ids(clear: Clear, num_blocks: int, count: int) -> tuple[float, float, float]:
    first, second = (partial(clear, random.sample(range(num_blocks), count)) for _ in range(2))
    return time_one_call(first, second)


def main() -> int:
    versions = ", ".join(f"{name} {version(name)}" for name in ("vllm", "torch", "triton"))
    print(f"{torch.cuda.get_device_name()}, {versions}\n")
    print("| Geometry | Ids | vLLM | kvscrub | Done, times sooner | kvscrub GB/s |")
    print("|---|--:|--:|--:|--:|--:|")
    speedups = []
    for name, (num_blocks, allocate, counts) in GEOMETRIES.items():
        caches = allocate(num_blocks)
        zeroer = kvscrub.create_zeroer(caches, num_blocks, backend="cuda")
        rivals = [stock_zeroer(caches, num_blocks).zero_block_ids, zeroer.zero_block_ids]
        for count in counts:
            for clear in rivals:
                verify(clear, caches, num_blocks, count)
            rounds = [[time_fresh_ids(c, num_blocks, count) for c in rivals] for _ in range(CALLS)]
            stock, ours = (summarize(list(samples)) for samples in zip(*rounds, strict=True))
            speedups.append(stock[1] / ours[1])
            bandwidth = count * zeroer.bytes_per_block / ours[0] / 1e3
            cells = [
                name,
                f"{count:,}",
                stock[2],
                ours[2],
                f"{speedups[-1]:.2f}",
                f"{bandwidth:,.0f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
        zeroer.close()
    return 0 if min(speedups) > 1 else 1


if __name__ == "__main__":
    sys.exit(main())
