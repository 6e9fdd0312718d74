"""The engine decides at start-up, for all of its workers at once, whether kvscrub is enabled."""

from importlib import metadata
from itertools import chain

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import EngineCore, Executor, Scheduler
from kvscrub.plugin.compat.versions import warning_if_untested
from kvscrub.plugin.engine.cached_blocks import AGES, CachedBlockAges
from kvscrub.plugin.engine.connector.hooks import (
    apply_connector_workarounds,
    order_clears_with_transfers,
    track_blocks_to_spare,
)
from kvscrub.plugin.engine.connector.leases import track_expired_leases
from kvscrub.plugin.engine.connector.plan import PLAN, ConnectorPlan
from kvscrub.plugin.engine.connector.stores import StoreFlusher
from kvscrub.plugin.engine.forget import FORGETTER, Forgetter
from kvscrub.plugin.engine.free_mode import FreedBlockClearer
from kvscrub.plugin.engine.limits import distinct_limits, scheduler_limits
from kvscrub.plugin.engine.nan.recovery import NanRecovery
from kvscrub.plugin.engine.new_blocks import clear_in_every_group_if, send_new_blocks
from kvscrub.plugin.engine.pause import track_pauses
from kvscrub.plugin.engine.retention import Retention
from kvscrub.plugin.engine.sleep import watch_for_worker_sleep
from kvscrub.plugin.engine.startup_checks import (
    UnprotectedWorkerError,
    require_nan_handling,
    require_retention,
    require_self_test_passes,
    stop_if_strict,
)
from kvscrub.plugin.engine.state import SETTINGS
from kvscrub.plugin.engine.tenants import TENANTS, BlockTenants
from kvscrub.plugin.engine.vendor import (
    require_one_vendor,
    require_supported_port,
    warning_if_port_is_untested,
)
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.ranks import gather
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.patching import call_after
from kvscrub.plugin.settings import Mode, OnNan, Settings, describe_misspelt_names
from kvscrub.plugin.workarounds.early_frees import prevent_early_frees
from kvscrub.plugin.workarounds.freed_entries import FreedEntries, groups_with_windows


def configure_workers(engine: EngineCore, executor: Executor) -> None:
    """Send the settings to the workers, because Ray does not copy our environment to them.

    This runs when the workers have loaded the model, before they allocate the cache.
    """
    settings = Settings.from_environment()
    SETTINGS.set(engine, settings)
    if settings.mode is Mode.OFF:
        return
    for misspelt in describe_misspelt_names():
        logger.warning("kvscrub: %s.", misspelt)
    version = metadata.version("kvscrub")
    try:
        call_workers(executor, worker_calls.configure, settings, version)
    except Exception as error:
        executor.shutdown()
        raise UnprotectedWorkerError(
            f"kvscrub is not loaded in every worker, or not in version {version}. Install that "
            "version on every node, and list it in VLLM_PLUGINS where that is set, or set "
            "KVSCRUB_MODE=off to run without it."
        ) from error
    require_one_vendor(engine, executor)
    require_supported_port(engine, executor)


def enable_if_safe(engine: EngineCore, scheduler: Scheduler) -> None:
    """Enable kvscrub on every worker, or on none if any worker or the scheduler has a limit.

    This runs when the cache has its final size, before the first request is scheduled.
    """
    track_pauses(engine)
    settings = SETTINGS.get(engine)
    if settings.mode is Mode.OFF:
        return
    num_blocks: int = require(scheduler, "kv_cache_manager.block_pool.num_gpu_blocks")
    plan = None
    if (connector := scheduler.get_kv_connector()) is not None:
        plan = ConnectorPlan(connector, engine.vllm_config, settings)
        PLAN.set(engine, plan)
    own = call_workers(engine, worker_calls.status)
    limits = distinct_limits(list(chain(*gather(engine.vllm_config, "start", own))))
    if not require(scheduler, "kv_cache_manager.coordinator.single_type_managers"):
        call_workers(engine, worker_calls.disable, [], num_blocks, True)
        logger.info("kvscrub: this model has no cache, so there is nothing to clear.")
        _track_cached_data(engine, scheduler)
        FORGETTER.set(engine, Forgetter(engine, flushers=[], with_expired_lease=(), clearer=None))
        if settings.on_nan is not OnNan.OFF:
            require_nan_handling(engine, limits, plan=None)
            NanRecovery(engine, settings.on_nan, plan=None, clearer=None)
        return

    limits += scheduler_limits(engine)
    allows_reset = not limits and (plan is None or plan.allows_reset)
    limits += plan.reasons_to_disable() if plan else []
    if settings.on_nan is not OnNan.OFF:
        require_nan_handling(engine, limits, plan)
    if settings.retention_seconds:
        require_retention(engine, limits, plan)
    if limits:
        stop_if_strict(engine, limits)
        call_workers(engine, worker_calls.disable, limits, num_blocks, allows_reset)
        logger.warning(
            "kvscrub is NOT protecting this engine, and leaves vLLM's own zeroing as it is: %s.",
            "; ".join(limits),
        )
        return

    connector_status = plan.status(engine) if plan else None
    call_workers(engine, worker_calls.enable, num_blocks, connector_status)
    require_self_test_passes(engine)
    workers = call_workers(engine, worker_calls.status)
    stop_if_strict(engine, distinct_limits(workers))
    watch_for_worker_sleep(engine)
    prevent_early_frees(scheduler)
    _redirect_freed_entries(engine, scheduler)
    if plan:
        apply_connector_workarounds(scheduler, plan)
    with_groups = any(call_workers(engine, worker_calls.needs_groups))
    flushers = order_clears_with_transfers(scheduler, plan, with_groups) if plan else []
    editors = track_blocks_to_spare(scheduler, plan) if plan else []
    send_new_blocks(scheduler, with_groups, editors)
    _track_cached_data(engine, scheduler)
    if with_groups:
        tenants = TENANTS.get(engine)
        must_erase = bool(settings.retention_seconds)
        clear_in_every_group_if(scheduler, lambda: must_erase or tenants.has_seen_salt)
    _clear_before_reuse(engine, plan, flushers)
    _log_enabled(engine, workers)


def _redirect_freed_entries(engine: EngineCore, scheduler: Scheduler) -> None:
    if windows := groups_with_windows(scheduler):
        by_worker = call_workers(engine, worker_calls.accept_freed_entries, windows)
        if unmasked := {group for groups in by_worker for group in groups}:
            call_after(scheduler, "schedule", FreedEntries(scheduler, unmasked).add_to_step)


def _track_cached_data(engine: EngineCore, scheduler: Scheduler) -> None:
    TENANTS.set(engine, BlockTenants(scheduler))
    AGES.set(engine, CachedBlockAges(scheduler.kv_cache_manager))


def _clear_before_reuse(
    engine: EngineCore, plan: ConnectorPlan | None, flushers: list[StoreFlusher]
) -> None:
    """Set up the features that clear a free block: forget, free mode, retention, NaN recovery."""
    settings = SETTINGS.get(engine)
    with_expired_lease = track_expired_leases(engine.scheduler, plan.leases if plan else [])
    clearer = None
    if not (plan and plan.with_untracked_transfers):
        clearer = FreedBlockClearer(flushers, withheld=with_expired_lease)
    FORGETTER.set(engine, Forgetter(engine, flushers, with_expired_lease, clearer))
    if clearer and settings.clears_freed_blocks:
        clearer.enable_free_mode(engine)
    if clearer and settings.retention_seconds:
        Retention(engine, settings.retention_seconds, AGES.get(engine), clearer, flushers)
    if settings.on_nan is not OnNan.OFF:
        NanRecovery(engine, settings.on_nan, plan, clearer)


def _log_enabled(engine: EngineCore, workers: list[WorkerStatus]) -> None:
    largest = max(workers, key=lambda worker: worker["bytes_per_block"])
    logger.info(
        "kvscrub: back end %s, mode %s, %d bytes per block.",
        largest["backend"],
        largest["mode"],
        largest["bytes_per_block"],
    )
    for untested in filter(None, [warning_if_untested(), warning_if_port_is_untested(engine)]):
        logger.warning(untested)
    if waiting := largest["details"].get("free_mode"):
        logger.warning("kvscrub: in free mode, %s.", waiting)
    if limits := distinct_limits(workers):
        logger.warning("kvscrub protects this engine only in part: %s.", "; ".join(limits))
