"""The `torch` back end: batched tensor writes, on any device."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.layout import Layout, Region
from kvscrub.adapters.ranges import Ranges
from kvscrub.adapters.transfer import ids_to_device
from kvscrub.adapters.zeroer import KVBlockZeroer

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TorchZeroer(KVBlockZeroer):
    """Writes through integer windows on the caches' storages, one write per window and call.

    Integers, because not every cache dtype has a fill, and because -0.0 is not zero bits.
    """

    def __init__(self, backend: str, layout: Layout) -> None:
        super().__init__(backend, layout)
        self._device = layout.device
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self._windows = [
                _window(region, run, layout.num_blocks)
                for region in layout.regions
                for run in _even_runs(region.ranges)
            ]

    def _zero_blocks(self, ids: PackedIds) -> None:
        index = ids_to_device(ids, self._device).long()
        for window in self._windows:
            window.index_fill_(0, index, 0)

    def _zero_all_blocks(self) -> None:
        for window in self._windows:
            window.zero_()

    def _flag_dirty_blocks(self) -> torch.Tensor:
        dirty = torch.zeros(self.num_blocks, dtype=torch.bool, device=self._device)
        for window in self._windows:
            # Unlike any(), these make no copy of the window.
            dirty |= (window.amax(dim=(1, 2)) != 0) | (window.amin(dim=(1, 2)) != 0)
        return dirty

    def _compile(self) -> None:
        """Tensor writes need no compilation."""

    def _release(self) -> None:
        self._windows.clear()


class _Run(NamedTuple):
    """`repeats` ranges of one length, `step` bytes apart."""

    start: int
    length: int
    step: int = 0
    repeats: int = 1


def _even_runs(ranges: Ranges) -> Iterator[_Run]:
    singles = map(_Run, ranges.starts.tolist(), ranges.lengths.tolist())
    run = next(singles)
    for single in singles:
        step = run.step or single.start - run.start
        if single.length == run.length and single.start == run.start + run.repeats * step:
            run = _Run(run.start, run.length, step, run.repeats + 1)
        else:
            yield run
            run = single
    yield run


def _window(region: Region, run: _Run, num_blocks: int) -> torch.Tensor:
    """View a run as `[blocks, ranges, words]`, in the widest word that fits its alignment."""
    offset = run.start - region.storage.data_ptr()
    stride = int(region.ranges.strides[0])
    word = math.gcd(max(_WORDS), run.start, offset, run.length, run.step, stride)
    return torch.empty(0, dtype=_WORDS[word], device=region.storage.device).set_(
        region.storage,
        offset // word,
        (num_blocks, run.repeats, run.length // word),
        (stride // word, run.step // word, 1),
    )
