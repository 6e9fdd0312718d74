"""Builds a worker's zeroer, and keeps it on the tensors that the layers use."""

from dataclasses import replace

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.selection import create_zeroer, select_backend
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.view_checks import require_block_fits_page
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.bindings import REBOUND_LAYERS, addresses_in
from kvscrub.plugin.compat.runner import adapter_for
from kvscrub.plugin.compat.views import layer_specs
from kvscrub.plugin.compat.worker import allow_late_compilation
from kvscrub.plugin.log import logger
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


def follow_new_tensors(state: WorkerState, runner: ModelRunner) -> None:
    """If a layer has new cache tensors, install a zeroer for them, and zero their null block.

    If that fails, the worker has a limit: it clears nothing and refuses a reset, until the tensors
    change again. While kvscrub is disabled, this only drops the old zeroer.
    The cache must be available.
    """
    if state.bindings is None or not (changed := state.bindings.take_changed_layers()):
        return
    state.num_losses += 1
    REBOUND_LAYERS.set(runner, REBOUND_LAYERS.get_or(runner, frozenset()).union(changed))
    if not state.is_enabled:
        # The next reset or audit builds another.
        state.close_zeroer()
        return
    try:
        with allow_late_compilation():
            require_new_tensors_fit(runner, state.num_blocks)
            zeroer = build_zeroer(state, runner, state.num_blocks)
            zeroer.zero_null_block()
        state.limits = []
        logger.info("kvscrub now clears the new cache tensors of %d layers.", len(changed))
    except Exception as error:
        # The old zeroer must go too, because the new tensors may lie in the memory that it clears.
        zeroer = build_empty_zeroer(state, state.num_blocks)
        state.limits = [f"a layer was bound to cache tensors that are not safe to clear ({error})"]
        logger.warning("kvscrub is NOT protecting this worker any more: %s.", *state.limits)
    state.allows_reset = not state.limits
    adapter_for(runner).install(zeroer)


def require_new_tensors_fit(runner: ModelRunner, num_blocks: int) -> None:
    """Raise unless each rebound layer's rows divide into the pool's blocks, within its page size.

    A layer may also have no cache, or share another layer's.
    """
    rebound = REBOUND_LAYERS.get_or(runner, frozenset())
    layers = runner.compilation_config.static_forward_context
    groups = adapter_for(runner).cache_views()
    cleared_addresses: set[int] = set()
    for specs, views in zip(layer_specs(runner.kv_cache_config), groups, strict=True):
        for name, spec in specs.items():
            cleared_addresses.update(addresses_in(layers[name].kv_cache))
            if name in rebound and views[name]:
                # With no rows per block given, the blocks must take up all the rows.
                whole = [replace(view, rows_per_block=None) for view in views[name]]
                require_block_fits_page(name, whole, num_blocks, spec)
    for name in rebound:
        if not cleared_addresses.issuperset(addresses_in(layers[name].kv_cache)):
            raise UnsafeLayoutError(f"{name} has a cache of its own, but is in no cache group")
