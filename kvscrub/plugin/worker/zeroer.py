"""Building a worker's zeroer."""

from kvscrub.adapters.selection import create_zeroer, select_backend
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.runner import adapter_for
from kvscrub.plugin.worker.state import WorkerState


def build_zeroer(state: WorkerState, runner: ModelRunner, num_blocks: int) -> RunnerZeroer:
    """Replace `state.zeroer` with a new one, and compile its kernels. The runner is unchanged."""
    state.close_zeroer()
    backend = select_backend(runner.device, state.settings.backend).backend
    state.zeroer = adapter_for(runner).create_zeroer(num_blocks, backend, state.settings.vendor)
    state.zeroer.counts = state.counts
    state.zeroer.warmup(num_blocks)
    return state.zeroer


def build_empty_zeroer(state: WorkerState, num_blocks: int) -> RunnerZeroer:
    """Replace `state.zeroer` with one that takes block ids and writes nothing."""
    state.close_zeroer()
    state.zeroer = RunnerZeroer([create_zeroer(None, num_blocks, state.settings.backend)])
    state.zeroer.counts = state.counts
    return state.zeroer
