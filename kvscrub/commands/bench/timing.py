"""Timing calls on any device, with the implementations taking turns."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypedDict

import numpy as np
import torch

Call: TypeAlias = Callable[[], object]
CallFactory: TypeAlias = Callable[[], Call]
"""Draws fresh arguments and returns the call to time. The drawing itself is not timed."""

# An implementation that has used this much time stops early, once it has the fewest samples.
_SECONDS_PER_IMPLEMENTATION = 2.0
_FEWEST_SAMPLES = 5
# The stream is kept busy for longer than the host needs for a call, up to some 20 ms.
_SHORTEST_STALL_CYCLES = 4_000_000
_LONGEST_STALL_CYCLES = 40_000_000
_STALL_CYCLES_PER_HOST_MICROSECOND = 4000


class Figure(TypedDict):
    median: float
    spread: float
    """Half the interquartile range."""


class Timing(TypedDict):
    calls: int
    host_us: Figure
    device_us: Figure | None
    """None except on a GPU, and where the host's time could not be kept out of it."""
    done_us: Figure
    gb_per_s: Figure | None
    """From the device time where there is one."""


class _Sample(NamedTuple):
    host_us: float
    device_us: float | None
    done_us: float


def figure_of(samples: Sequence[float]) -> Figure:
    lower, median, upper = np.percentile(samples, [25, 50, 75]).tolist()
    return Figure(median=median, spread=(upper - lower) / 2)


def time_alternately(
    implementations: Mapping[str, CallFactory], device: torch.device, calls: int, num_bytes: int
) -> dict[str, Timing]:
    """Time the implementations in turns. `num_bytes` is what one call has to write or read."""
    samples: dict[str, list[_Sample]] = {name: [] for name in implementations}
    seconds = dict.fromkeys(implementations, 0.0)
    for implementation in implementations.values():
        implementation()()
    for turn in range(calls):
        # In both orders, so that each follows the other as often as itself.
        for name in reversed(samples) if turn % 2 else samples:
            if turn < _FEWEST_SAMPLES or seconds[name] < _SECONDS_PER_IMPLEMENTATION:
                samples[name].append(sample := _sample(implementations[name], device))
                seconds[name] += sample.done_us / 1e6
    return {name: _summarize(taken, num_bytes) for name, taken in samples.items()}


def _sample(implementation: CallFactory, device: torch.device) -> _Sample:
    synchronize = torch.get_device_module(device).synchronize
    call = implementation()
    synchronize()
    called = time.perf_counter()
    call()
    returned = time.perf_counter()
    synchronize()
    completed = time.perf_counter()
    host_us = (returned - called) * 1e6
    return _Sample(
        host_us, _device_time(implementation, device, host_us), (completed - called) * 1e6
    )


def _device_time(implementation: CallFactory, device: torch.device, host_us: float) -> float | None:
    """Time one more call, queued behind a stall so that the device never waits for the host."""
    module = torch.get_device_module(device)
    cycles = _SHORTEST_STALL_CYCLES + int(host_us * _STALL_CYCLES_PER_HOST_MICROSECOND)
    # The stall is sized in a GPU's cycles. torch_npu's `_sleep` also needs a recent CANN operator.
    if device.type != "cuda" or cycles > _LONGEST_STALL_CYCLES:
        return None
    call = implementation()
    start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
    module._sleep(cycles)
    start.record()
    call()
    end.record()
    outlasted_stall = start.query()
    end.synchronize()
    return None if outlasted_stall else float(start.elapsed_time(end)) * 1e3


def _summarize(samples: list[_Sample], num_bytes: int) -> Timing:
    done = [sample.done_us for sample in samples]
    on_device = [sample.device_us for sample in samples if sample.device_us]
    if 2 * len(on_device) <= len(samples):
        on_device = []
    return Timing(
        calls=len(samples),
        host_us=figure_of([sample.host_us for sample in samples]),
        device_us=figure_of(on_device) if on_device else None,
        done_us=figure_of(done),
        gb_per_s=figure_of([num_bytes / us / 1e3 for us in on_device or done])
        if num_bytes
        else None,
    )
