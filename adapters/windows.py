"""A region's byte ranges as strided tensors, for back ends that write with torch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kvscrub.adapters.layout import Layout, Region
from kvscrub.adapters.ranges import even_runs, signed_address

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Window(NamedTuple):
    """Evenly spaced ranges of a storage, as `[blocks, ranges, words]`.

    Words, because not every cache dtype has a fill. Compare them only as integers, because -0.0 is
    not zero bits.
    """

    dtype: torch.dtype
    offset: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]


def plan_windows(region: Region, num_blocks: int, widest_word: int) -> Iterator[Window]:
    """Cover a region exactly, each window in the widest word that fits its alignment."""
    stride = int(region.ranges.strides[0])
    for run in even_runs(region.ranges):
        offset = run.start - signed_address(region.storage.data_ptr())
        word = math.gcd(widest_word, run.start, offset, run.length, run.step, stride)
        yield Window(
            _WORDS[word],
            offset // word,
            (num_blocks, run.repeats, run.length // word),
            (stride // word, run.step // word, 1),
        )


def windows_on(layout: Layout, widest_word: int) -> list[torch.Tensor]:
    """Return tensors on the layout's storages that cover its ranges exactly, and in order."""
    # Tensors made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        return [
            torch.empty(0, dtype=window.dtype, device=layout.device).set_(
                region.storage, window.offset, window.shape, window.strides
            )
            for region in layout.regions
            for window in plan_windows(region, layout.num_blocks, widest_word)
        ]
