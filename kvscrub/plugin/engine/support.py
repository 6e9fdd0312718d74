"""Whether an engine and its workers can be protected, and the checks that stop start-up."""

import time
from collections.abc import Iterable
from itertools import chain

from kvscrub.adapters.discovery import vendor_for
from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.connectors import dotted_name
from kvscrub.plugin.compat.protocols import EngineCore, Executor
from kvscrub.plugin.compat.safe_classes import limits_for_unknown_classes
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.ranks import gather, ranks_in_step
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.messages.strict import StrictModeError
from kvscrub.plugin.settings import ON_NAN, RETENTION, OnNan, Settings

_VLLMS_POOL = "vllm.v1.core.block_pool.BlockPool"


class UnprotectedWorkerError(KVScrubError, RuntimeError):
    pass


def distinct_limits(workers: Iterable[WorkerStatus]) -> list[str]:
    return list(dict.fromkeys(limit for worker in workers for limit in worker["limits"]))


def check_workers_can_clear(engine: EngineCore) -> str | None:
    """Return why some worker cannot clear or read its cache right now, or None if all can."""
    return next(filter(None, call_workers(engine, worker_calls.check_can_clear)), None)


def worker_limits(engine: EngineCore) -> list[str]:
    """Under `external_launcher`, this includes the limits of the other ranks' workers."""
    own = call_workers(engine, worker_calls.status)
    return distinct_limits(chain(*gather(engine.vllm_config, "start", own)))


def scheduler_limits(engine: EngineCore) -> list[str]:
    """Describe each reason why a block id from the scheduler may not be safe to clear."""
    pool = engine.scheduler.kv_cache_manager.block_pool
    managers = engine.scheduler.kv_cache_manager.coordinator.single_type_managers
    limits = limits_for_unknown_classes(managers, engine.vllm_config.device_config.device_type)
    if any(manager.block_pool is not pool for manager in managers):
        limits.append("the scheduler hands out blocks from more than one pool")
    # Another pool need not keep memory behind its free blocks. kvcached's maps it on demand.
    if (name := dotted_name(type(pool))) != _VLLMS_POOL:
        limits.append(
            f"the block pool is {name} and not vLLM's own, so kvscrub cannot tell which blocks "
            "it may write to"
        )
    return limits


def require_one_vendor(executor: Executor, device_type: str) -> None:
    """Each process chooses for itself, so a node that lacks a package would choose another."""
    vendor = vendor_for(device_type)
    own = vendor.name if vendor else None
    for rank, name in enumerate(call_workers(executor, worker_calls.vendor, device_type)):
        if name != own:
            raise UnprotectedWorkerError(
                f"the engine's kvscrub vendor for {device_type} is {own or 'none'}, but rank "
                f"{rank}'s is {name or 'none'}. Install the same vendor packages on every "
                "node, or set KVSCRUB_MODE=off to run without kvscrub."
            )


def require_settings_can_work(
    engine: EngineCore, settings: Settings, limits: list[str], plan: ConnectorPlan
) -> None:
    """Stop start-up if the engine could not keep the promise of a setting that the user has set."""
    _stop_if_on_nan_is_set(settings, limits + plan.reasons_nans_cannot_be_handled())
    if settings.retention_seconds:
        reasons = limits.copy() or plan.reasons_blocks_cannot_expire()
        if ranks_in_step(engine.vllm_config):
            reasons.append("under external_launcher, each rank would evict blocks by its own clock")
        if reasons:
            raise cannot_work(RETENTION, reasons)
    if settings.strict and limits:
        raise StrictModeError(limits)


def require_self_test_passes(engine: EngineCore) -> None:
    start = time.perf_counter()
    for index, fault in enumerate(call_workers(engine, worker_calls.self_test)):
        if fault:
            rank = call_workers(engine, worker_calls.status)[index]["rank"]
            raise UnprotectedWorkerError(
                f"kvscrub's self-test failed on rank {rank}: {fault}. Try another back end, such "
                "as KVSCRUB_BACKEND=torch, or set KVSCRUB_MODE=off to run without protection."
            )
    logger.info("kvscrub passed its self-test in %.2f s.", time.perf_counter() - start)


def settle_nan_handling(
    engine: EngineCore, settings: Settings, limits: list[str], plan: ConnectorPlan
) -> str | None:
    """Return why no rank will handle a NaN, after telling the workers, or None if all will.

    Call this when the workers are enabled or disabled. If the user has set a value that cannot
    work, it stops start-up.
    """
    from vllm import envs

    if settings.on_nan is OnNan.OFF:
        return f"{ON_NAN} is off"
    reasons = limits + plan.reasons_nans_cannot_be_handled()
    if not settings.is_on_nan_set and probes.RAISES_ON_NAN.read(envs):
        reasons.append(f"{probes.RAISES_ON_NAN.name} asks vLLM to stop at a NaN")
    own = reasons or list(filter(None, call_workers(engine, worker_calls.check_can_handle_nans)))
    if not (reasons := list(dict.fromkeys(chain(*gather(engine.vllm_config, "start", own))))):
        return None
    _stop_if_on_nan_is_set(settings, reasons)
    reason = "; ".join(reasons)
    call_workers(engine, worker_calls.stop_handling_nans, reason)
    return reason


def _stop_if_on_nan_is_set(settings: Settings, reasons: list[str]) -> None:
    if reasons and settings.is_on_nan_set and settings.on_nan is not OnNan.OFF:
        raise cannot_work(f"{ON_NAN}={settings.on_nan.value}", reasons)


def cannot_work(setting: str, reasons: list[str]) -> InvalidValueError:
    return InvalidValueError(f"{setting} cannot work in this engine: {'; '.join(reasons)}")
