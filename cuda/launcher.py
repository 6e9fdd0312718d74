"""Launching a kernel for as little host time as Triton allows."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton

from kvscrub.cuda.kernels import INTERPRETED, run_time_parameters

Grid = tuple[int, int, int]
Launch = Callable[[Grid, int, tuple[int, ...]], None]
"""Takes the grid, the current stream's handle, and the kernel's run-time arguments."""

_NUM_WARPS = 4
_MAX_GRID_Y = 65_535


def compile_kernel(kernel: Any, ragged: bool) -> Launch:
    """Compile and load a kernel on the current device, by a launch that touches no memory."""

    def through_dispatcher(grid: Grid, stream: int, arguments: tuple[int, ...]) -> None:
        kernel[grid](*arguments, ragged, num_warps=_NUM_WARPS)

    if INTERPRETED:
        return through_dispatcher

    idle_grid, idle_arguments = (1, 1, 1), (0,) * len(run_time_parameters(kernel.fn))
    compiled = kernel[idle_grid](*idle_arguments, ragged, num_warps=_NUM_WARPS)
    try:
        direct = _past_dispatcher(compiled, ragged)
        direct(idle_grid, current_stream(), idle_arguments)
    except (AttributeError, TypeError) as error:
        warnings.warn(
            f"kvscrub cannot launch compiled kernels directly under Triton {triton.__version__} "
            f"({error}). Blocks are cleared as ever, for more host time per call.",
            RuntimeWarning,
            stacklevel=2,
        )
        return through_dispatcher
    return direct


def grid_for_blocks(num_tiles: int, count: int) -> Grid:
    depth = -(-count // _MAX_GRID_Y)
    return num_tiles, -(-count // depth), depth


def gpu_index(device: torch.device) -> int:
    """-1 under the interpreter, for which `torch.cuda.device` does nothing."""
    return -1 if INTERPRETED else device.index


def current_stream() -> int:
    """The handle of the current device's current stream, without making a `torch.Stream`."""
    driver = triton.runtime.driver.active
    handle: int = driver.get_current_stream(driver.get_current_device())
    return handle


def _past_dispatcher(compiled: Any, ragged: bool) -> Launch:
    """Triton's dispatcher costs more than a small clear, to find a kernel that never changes.

    This is the private call that it ends in, the same in Triton 3.6 and 3.8.
    """
    run = compiled.run

    def launch(grid: Grid, stream: int, arguments: tuple[int, ...]) -> None:
        # The three Nones are the profiler's metadata and hooks.
        function, metadata = compiled.function, compiled.packed_metadata
        run(*grid, stream, function, metadata, None, None, None, *arguments, ragged)

    return launch
