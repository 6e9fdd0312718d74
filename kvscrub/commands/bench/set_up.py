"""Building a zeroer, without compiling its kernels."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import torch

from kvscrub.adapters.selection import create_zeroer
from kvscrub.commands.bench.comparison import KVSCRUB, Bench, Comparison, counted, too_large

WORK = "create_zeroer"
_BLOCKS, _ROWS_PER_BLOCK, _ROW_BYTES = 2, 64, 4096
# With gaps between the rows no ranges merge, which is the most work that these sizes can be.
_ROW_STRIDE = _ROW_BYTES + 128


def time_set_up(bench: Bench, layer_counts: Sequence[int] = (200, 2000)) -> Iterator[Comparison]:
    for count in layer_counts:
        case = f"{counted(count, 'layer')} of {_ROWS_PER_BLOCK} rows a block"
        fits = count * _BLOCKS * _ROWS_PER_BLOCK * _ROW_STRIDE <= bench.memory
        yield _comparison(bench, case, count) if fits else too_large(WORK, case)


def _comparison(bench: Bench, case: str, count: int) -> Comparison:
    shape = _BLOCKS * _ROWS_PER_BLOCK, _ROW_STRIDE
    layers = [
        torch.empty(shape, dtype=torch.uint8, device=bench.device)[:, :_ROW_BYTES]
        for _ in range(count)
    ]
    create = partial(create_zeroer, layers, _BLOCKS, bench.backend)
    comparison = bench.compare(WORK, case, 0, {KVSCRUB: lambda: create})

    allocated = getattr(torch.get_device_module(bench.device), "memory_allocated", int)
    before = allocated()
    with closing(create()):
        comparison["bytes"] = allocated() - before
    return comparison
