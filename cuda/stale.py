"""Launching the kernels that clear stale states."""

from collections.abc import Callable

import torch

from kvscrub.adapters.layout import Layout
from kvscrub.adapters.ranges import even_runs
from kvscrub.adapters.stale_rows import StaleRows
from kvscrub.cuda import stale_kernels
from kvscrub.cuda.launcher import compile_once, gpu_index, stream_finder
from kvscrub.cuda.tiles import is_ragged, most_tiles_in, require_few_tiles

# About what a large GPU runs at once. More would only add to the cost of a step with no new row.
_PROGRAMS_TO_FILL_A_GPU = 2048
_NO_RUN = (0, 0, 0, 0, 0)


def row_arguments(rows: StaleRows, num_blocks: int) -> tuple[int, ...]:
    has_state, indices = rows
    slots, slot_stride = (indices.shape[1], indices.stride(1)) if indices.ndim == 2 else (1, 0)
    return (
        *(indices.numel(), slots, has_state.data_ptr(), has_state.stride(0)),
        *(indices.data_ptr(), indices.stride(0), slot_stride, indices.itemsize, num_blocks),
    )


def programs_per_tile(rows: StaleRows, num_tiles: int) -> int:
    """How many programs share the rows of one tile."""
    return max(1, min(rows.indices.numel(), _PROGRAMS_TO_FILL_A_GPU // num_tiles))


def plan_stale_clear(layout: Layout) -> Callable[[StaleRows], None]:
    """Return a function that clears new rows' states, with the byte ranges as kernel arguments.

    Uploading a table instead would wait for the device, which a graph capture does not allow.
    """
    runs = [
        (run, int(region.ranges.strides[0]))
        for region in layout.regions
        for run in even_runs(region.ranges)
    ]
    launches = []
    for first in range(0, len(runs), stale_kernels.INLINE_RUNS):
        batch = runs[first : first + stale_kernels.INLINE_RUNS]
        words = [(run.start, stride, run.length, run.step, run.repeats) for run, stride in batch]
        words += [_NO_RUN] * (stale_kernels.INLINE_RUNS - len(batch))
        num_tiles = max(most_tiles_in(run.length) * run.repeats for run, _ in batch)
        require_few_tiles(num_tiles)
        launches.append((num_tiles, len(batch), sum(words, ())))
    index, num_blocks = gpu_index(layout.device), layout.num_blocks
    launch = compile_once(index, stale_kernels.zero_stale_runs, is_ragged(layout.ranges))
    current_stream = stream_finder(index)

    def clear(rows: StaleRows) -> None:
        arguments = row_arguments(rows, num_blocks)
        with torch.cuda.device(index):
            stream = current_stream()
            for num_tiles, depth, words in launches:
                grid = (num_tiles, programs_per_tile(rows, num_tiles * depth), depth)
                launch(grid, stream, (*arguments, *words))

    return clear
