"""Reads blocks by copies of slices, because a 310P's operators take few dtypes."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.checksums import BlockReader, Copies, CopyBlocks
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.views import ResolvedView
from kvscrub.ascend import tiled
from kvscrub.ascend.plain import is_beyond_older_operators, plain_windows, require_newer_operators


class SliceReader(BlockReader):
    """One copy for each run of consecutive ids, in each window and each tiled tensor."""

    def _plan_copies(self, layout: Layout) -> CopyBlocks:
        windows = list(plain_windows(layout))
        tiled_copies = [*map(self._plan_tiled_copy, tiled.tiled_views(layout))]
        needs_newer_operators = any(map(is_beyond_older_operators, windows))

        @torch.inference_mode()
        def copy(ids: PackedIds) -> list[Copies]:
            if needs_newer_operators:
                require_newer_operators()
            runs = runs_in(ids)
            plain = [
                [window[run.start : run.stop].to("cpu", non_blocking=True) for run in runs]
                for window in windows
            ]
            return plain + [copy_tiled(runs) for copy_tiled in tiled_copies]

        return copy

    def _plan_tiled_copy(self, view: ResolvedView) -> Callable[[list[range]], Copies]:
        return partial(_copy_tiled_slices, view)


def _copy_tiled_slices(view: ResolvedView, runs: list[range]) -> Copies:
    """Each of these copies converts the whole tensor, and waits for the device."""
    return [
        tiled.blocks_of(view, run).cpu().movedim(view.block_dim, 0).reshape(len(run), 1, -1)
        for run in runs
    ]


def runs_in(ids: Iterable[int]) -> list[range]:
    """The runs keep the order of the ids."""
    runs: list[range] = []
    for block_id in ids:
        first = runs.pop().start if runs and runs[-1].stop == block_id else block_id
        runs.append(range(first, block_id + 1))
    return runs
