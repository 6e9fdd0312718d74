"""Launching a kernel for as little host time as Triton allows."""

import copy
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import triton

from kvscrub.cuda.errors import explain_triton_errors
from kvscrub.cuda.kernels import INTERPRETED, run_time_parameters

Grid = tuple[int, int, int]
Launch = Callable[[Grid, int, tuple[int, ...]], None]
"""Takes the grid, the current stream's handle, and the kernel's run-time arguments."""

# Even with AMD's 64 threads to a warp, each thread has four 16-byte vectors of a tile.
_NUM_WARPS = 4
_MAX_GRID_Y = 65_535
# Triton multiplies a grid's sides in an int32, and skips the launch in silence if that overflows.
# Half of that range leaves room for the idle programs that round a grid up.
# HIP counts threads in a uint32, and a program has up to 256. This is half of that range too.
_MAX_PROGRAMS = 1 << 23 if torch.version.hip else 1 << 30

# The public function checks on every call whether CUDA has started.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def compile_kernel(kernel: Any, *constants: int, num_warps: int = _NUM_WARPS) -> Launch:
    """Compile and load a kernel on the current device, by a launch that touches no memory."""

    def through_dispatcher(grid: Grid, stream: int, arguments: tuple[int, ...]) -> None:
        kernel[grid](*arguments, *constants, num_warps=num_warps)

    if INTERPRETED:
        return through_dispatcher

    idle_grid, idle_arguments = (1, 1, 1), (0,) * len(run_time_parameters(kernel.fn))
    with explain_triton_errors(f"launch {kernel.__name__}"):
        compiled = kernel[idle_grid](*idle_arguments, *constants, num_warps=num_warps)
    if torch.version.hip:
        # The direct launch repeats a private call of Triton's NVIDIA back end.
        return through_dispatcher
    try:
        direct = _bypass_dispatcher(compiled, len(idle_arguments), constants)
        direct(idle_grid, stream_finder(current_gpu())(), idle_arguments)
    except (AttributeError, TypeError) as error:
        warnings.warn(
            f"kvscrub cannot launch compiled kernels directly under Triton {triton.__version__} "
            f"({error}). Blocks are cleared as ever, for more host time per call.",
            RuntimeWarning,
            stacklevel=2,
        )
        return through_dispatcher
    return direct


@cache
def compile_once(index: int, kernel: Any, *constants: int, num_warps: int = _NUM_WARPS) -> Launch:
    """Compile a kernel on this GPU, or return the launch that an earlier call made."""
    with torch.cuda.device(index):
        return compile_kernel(kernel, *constants, num_warps=num_warps)


def grid_for_blocks(num_tiles: int, count: int) -> Grid:
    depth = -(-count // _MAX_GRID_Y)
    return num_tiles, -(-count // depth), depth


def split_blocks(num_tiles: int, count: int, neighbours: int = 1) -> list[tuple[int, int, Grid]]:
    """Share out `count` blocks among launches, as `(first, count, grid)` for each.

    With `neighbours`, grid axis 0 holds the tiles of that many blocks.
    """
    width = num_tiles * neighbours
    step = max(1, _MAX_PROGRAMS // width) * neighbours
    launches = []
    for first in range(0, count, step):
        part = min(step, count - first)
        launches.append((first, part, grid_for_blocks(width, -(-part // neighbours))))
    return launches


def gpu_index(device: torch.device) -> int:
    """-1 for the interpreter's CPU, for which `torch.cuda.device` does nothing."""
    return -1 if device.type == "cpu" else device.index


def stream_finder(index: int) -> Callable[[], int]:
    """Return a function that gives the current stream's handle, and builds no `torch.Stream`."""
    if index < 0:
        return lambda: 0
    with explain_triton_errors("load its driver"):
        return partial(triton.runtime.driver.active.get_current_stream, index)


def _bypass_dispatcher(compiled: Any, num_arguments: int, constants: tuple[int, ...]) -> Launch:
    """Return a launch that skips Triton's dispatcher, which costs more than a small clear.

    The dispatcher ends in a native call, which is private and differs between releases. So record
    that call once, and repeat it later with another grid, stream and arguments.
    """
    run = compiled.run
    if run.global_scratch_size or run.profile_scratch_size:
        raise TypeError("each launch needs scratch memory of its own")
    grid_and_stream, given = (2, 3, 4, 5), (*range(6, 6 + num_arguments), *constants)
    call: list[Any] = []
    spy = copy.copy(run)
    spy.launch = lambda *native_arguments: call.extend(native_arguments)
    # The three Nones are the profiler's metadata and hooks.
    spy(*grid_and_stream, compiled.function, compiled.packed_metadata, None, None, None, *given)

    is_nested = call[-1:] == [given]
    native, fixed = run.launch, tuple(call[4 : -1 if is_nested else -len(given)])
    if call != [*grid_and_stream, *fixed, *([given] if is_nested else given)]:
        raise TypeError("its native launch takes arguments in an unknown order")

    def launch(grid: Grid, stream: int, arguments: tuple[int, ...]) -> None:
        if is_nested:
            native(*grid, stream, *fixed, arguments + constants)
        else:
            native(*grid, stream, *fixed, *arguments, *constants)

    # Triton 3.8 unloads a kernel once nothing refers to it.
    vars(launch)["kernel"] = compiled
    return launch
