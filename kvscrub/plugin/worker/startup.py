"""A worker's start-up: `configure`, vLLM allocates the cache, then `enable` or `disable`."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata

from kvscrub.adapters.errors import InvalidValueError, UnsafeLayoutError, UnsupportedDeviceError
from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.integration.protocols import KVCacheConfig, ModelRunner
from kvscrub.integration.view_checks import require_whole_blocks
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.bindings import Bindings
from kvscrub.plugin.compat.block_tables import groups_with_masked_tables
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.runner import adapter_for, limit_for_unknown_runner
from kvscrub.plugin.compat.worker import worker_connector
from kvscrub.plugin.messages.connector import ConnectorStatus
from kvscrub.plugin.patching import call_after, wrap
from kvscrub.plugin.settings import OnNan, Settings
from kvscrub.plugin.workarounds import graph_guard
from kvscrub.plugin.workarounds.freed_entries import apply_freed_entries
from kvscrub.plugin.workarounds.pooled_chunks import drop_chunks_on_resume
from kvscrub.plugin.worker.connector import finish_clears_before_loads, finish_stores_before_clears
from kvscrub.plugin.worker.limits import connector_limits, worker_limits
from kvscrub.plugin.worker.nan import guard_logits
from kvscrub.plugin.worker.reset import add_clear_kv_cache, clear_null_block
from kvscrub.plugin.worker.state import STATE, WorkerState
from kvscrub.plugin.worker.steps import check_steps
from kvscrub.plugin.worker.zeroer import build_empty_zeroer, build_zeroer


def configure(wrapper: WorkerWrapperBase, settings: Settings, kvscrub_version: str) -> None:
    """Store the engine's settings, and hook the allocation of the cache and the shutdown."""
    if (own_version := metadata.version("kvscrub")) != kvscrub_version:
        raise InvalidValueError(
            f"this worker has kvscrub {own_version}, and its engine has {kvscrub_version}"
        )
    state = WorkerState(settings)
    STATE.set(wrapper, state)
    # Wrap the instance's methods, because Ray copies the class's before any plugin loads.
    wrap(wrapper, "initialize_from_config", partial(_allocate_then_prepare, weakref.proxy(wrapper)))
    wrap(wrapper, "shutdown", partial(_close_then_shut_down, state))


def enable(
    wrapper: WorkerWrapperBase, num_blocks: int, connector_status: ConnectorStatus | None
) -> None:
    """Install the prepared zeroer in the runner, and the graph guard if the runner needs it."""
    state, runner = STATE.get(wrapper), wrapper.worker.model_runner
    zeroer = state.zeroer
    if zeroer is None:
        raise MissingHookError("call of WorkerWrapperBase.initialize_from_config")
    if zeroer.num_blocks != num_blocks:
        # An extensible cache has memory behind fewer blocks than it reserved addresses for.
        zeroer = build_zeroer(state, runner, num_blocks)
    state.connector = connector_status
    if connector_status is not None and (connector := worker_connector()) is not None:
        finish_stores_before_clears(runner, connector)
        if note := finish_clears_before_loads(runner, connector):
            details = connector_status.details | {"connector_wait": note}
            state.connector = connector_status._replace(details=details)
    adapter_for(runner).install(zeroer)
    check_steps(state, runner)
    state.has_graph_guard = graph_guard.is_needed(runner)
    if state.has_graph_guard:
        graph_guard.install(wrapper.worker)
    state.is_enabled = True
    _allow_reset_and_audit(wrapper, num_blocks)
    if state.settings.clears_freed_blocks:
        # vLLM's warm-up has written to blocks that no request will ever free.
        zeroer.clear_all()
    clear_null_block(wrapper)
    if probes.CAPTURE_MODEL.exists_on(runner):
        weak_wrapper = weakref.proxy(wrapper)
        call_after(runner, probes.CAPTURE_MODEL.name, lambda _: clear_null_block(weak_wrapper))


def disable(
    wrapper: WorkerWrapperBase, limits: list[str], num_blocks: int, allows_reset: bool
) -> None:
    """Drop the prepared zeroer, and leave the runner's own zeroing as it is."""
    state = STATE.get(wrapper)
    state.close_zeroer()
    state.limits, state.allows_reset = limits, allows_reset
    _allow_reset_and_audit(wrapper, num_blocks)


def needs_groups(wrapper: WorkerWrapperBase) -> bool:
    zeroer = STATE.get(wrapper).zeroer
    return zeroer is not None and zeroer.needs_groups


def accept_freed_entries(wrapper: WorkerWrapperBase, groups: list[int]) -> list[int]:
    runner = wrapper.worker.model_runner
    unmasked = sorted(set(groups).difference(groups_with_masked_tables(runner)))
    if unmasked:
        apply_freed_entries(runner, unmasked)
    return unmasked


def _allocate_then_prepare(
    wrapper: WorkerWrapperBase,
    initialize: Callable[[Sequence[KVCacheConfig]], object],
    kv_cache_configs: Sequence[KVCacheConfig],
) -> object:
    """Build the zeroer after vLLM has allocated the cache, outside the pool that sleep frees.

    That is also before vLLM's warm-up, after which vLLM reports any compilation as a fault.
    """
    result = initialize(kv_cache_configs)
    state, runner = STATE.get(wrapper), require(wrapper, "worker.model_runner")
    if limit := limit_for_unknown_runner(runner):
        state.limits = [limit]
        return result
    _prepare_zeroer(wrapper, kv_cache_configs[wrapper.global_rank])
    if state.settings.on_nan is not OnNan.OFF:
        guard_logits(state, runner)
    return result


def _prepare_zeroer(wrapper: WorkerWrapperBase, config: KVCacheConfig) -> None:
    """Build a zeroer without installing it, or record the limits that forbid one."""
    state = STATE.get(wrapper)
    if not config.kv_cache_tensors:
        # The engine sends block ids even to a pipeline stage that has no cache.
        build_empty_zeroer(state, config.num_blocks)
        return
    state.planned_blocks = config.num_blocks
    runner: ModelRunner = require(wrapper, "worker.model_runner")
    adapter = adapter_for(runner)
    state.limits = worker_limits(wrapper.vllm_config, config) or adapter.limits()
    state.limits += connector_limits(wrapper.worker)
    if state.limits:
        return
    try:
        require_whole_blocks(adapter.cache_views(), config.num_blocks)
        build_zeroer(state, runner, config.num_blocks)
    except (UnsafeLayoutError, UnsupportedDeviceError) as error:
        state.limits = [str(error)]


def _allow_reset_and_audit(wrapper: WorkerWrapperBase, num_blocks: int) -> None:
    state = STATE.get(wrapper)
    state.num_blocks = num_blocks
    if state.planned_blocks:
        state.bindings = Bindings(wrapper.worker.model_runner)
    state.sleep.watch(wrapper.worker, after_wake=partial(clear_null_block, weakref.proxy(wrapper)))
    add_clear_kv_cache(wrapper)
    if state.allows_reset and not limit_for_unknown_runner(wrapper.worker.model_runner):
        drop_chunks_on_resume(wrapper.worker.model_runner)


def _close_then_shut_down(state: WorkerState, shutdown: Callable[[], object]) -> object:
    """Close the zeroer first, so that vLLM's shutdown drops the last reference to the cache."""
    state.close_zeroer()
    state.bindings = state.logits_replayer = None
    state.hooks.close()
    return shutdown()
