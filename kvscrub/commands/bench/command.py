"""`kvscrub bench`: each of kvscrub's calls beside its peers, on this machine's device."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout

import torch

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.adapters.selection import backend_for, select_backend
from kvscrub.commands.bench.blocks import time_blocks
from kvscrub.commands.bench.comparison import Bench, Comparison
from kvscrub.commands.bench.report import render_comparisons
from kvscrub.commands.bench.set_up import time_set_up
from kvscrub.commands.bench.states import time_states
from kvscrub.commands.installation import default_device, describe_machine
from kvscrub.commands.progress import show_progress
from kvscrub.harness.isolation import local_environment
from kvscrub.plugin.settings import Settings

_PARTS: dict[str, Callable[[Bench], Iterator[Comparison]]] = {
    "blocks": time_blocks,
    "states": time_states,
    "set-up": time_set_up,
}
_CALLS = 50
_GIB = 1 << 30
_CPU_MEMORY = 4 * _GIB
_SHARE_OF_FREE_MEMORY = 0.6


def run_bench(parts: Sequence[str], memory_gib: float | None, as_json: bool) -> int:
    started_at = time.monotonic()
    device = default_device()
    backend = select_backend(device, Settings.from_environment().backend).backend
    if device.type == "cpu" and backend in ("cuda", "rocm"):
        raise InvalidValueError(
            "Triton's interpreter would take days, and show nothing; unset KVSCRUB_BACKEND"
        )
    backend_for(device, backend).configure_as_in_server()
    bench = Bench(device, backend, _memory_for(device, memory_gib), _CALLS)

    # The peer imports vLLM.
    os.environ.update(local_environment({}))
    comparisons = []
    # vLLM logs to standard output.
    with redirect_stdout(sys.stderr):
        for part in dict.fromkeys(parts or _PARTS):
            for comparison in _PARTS[part](bench):
                comparisons.append(comparison)
                show_progress(started_at, comparison["work"], comparison["case"])
            bench.release_cached_memory()

    machine = describe_machine()
    if as_json:
        print(json.dumps({**machine, "backend": backend, "contests": comparisons}, indent=2))
    else:
        print(render_comparisons(machine, backend, comparisons))
    return 0


def _memory_for(device: torch.device, memory_gib: float | None) -> int:
    if device.type == "cpu":
        free, default = _available_host_memory(), _CPU_MEMORY
    else:
        free, _ = torch.get_device_module(device).mem_get_info()
        default = free
    if memory_gib is None:
        return min(default, int(free * _SHARE_OF_FREE_MEMORY))
    if memory_gib * _GIB > free:
        raise InvalidValueError(
            f"--memory-gib is {memory_gib:g}, but the {device.type} has {free / _GIB:.1f} GiB free"
        )
    return int(memory_gib * _GIB)


def _available_host_memory() -> int:
    """Read it from Linux's /proc. On other systems, assume that there is no limit."""
    try:
        with open("/proc/meminfo") as lines:
            return next(int(line.split()[1]) << 10 for line in lines if "MemAvailable" in line)
    except (OSError, StopIteration):
        return sys.maxsize
