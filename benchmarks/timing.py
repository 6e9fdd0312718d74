"""Timing one call on an NVIDIA GPU."""

import statistics
import time
from collections.abc import Callable

import torch

# Long enough to outlast the host's side of any call, which device time must not include.
STALL_CYCLES = 4_000_000


def time_one_call(
    first: Callable[[], object], second: Callable[[], object]
) -> tuple[float, float, float]:
    """Microseconds until a call returns, on the device, and until it has completed.

    Device time takes a call of its own, `second`.
    """
    torch.cuda.synchronize()
    called = time.perf_counter()
    first()
    returned = time.perf_counter()
    torch.cuda.synchronize()
    completed = time.perf_counter()

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(STALL_CYCLES)
    start.record()
    second()
    end.record()
    end.synchronize()
    return (returned - called) * 1e6, start.elapsed_time(end) * 1e3, (completed - called) * 1e6


def summarize(samples: list[tuple[float, float, float]]) -> tuple[float, float, str]:
    hosts, devices, dones = zip(*samples, strict=True)
    host, device = statistics.median(hosts), statistics.median(devices)
    lower, done, upper = statistics.quantiles(dones, n=4)
    return device, done, f"{host:,.1f} / {device:,.1f} / {done:,.1f} ± {(upper - lower) / 2:.1f}"
