"""Reasons not to clear that only the engine core can see."""

from kvscrub.plugin.compat.connectors import dotted_name
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.compat.safe_classes import limits_for_unknown_classes
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.messages.status import WorkerStatus

_VLLMS_POOL = "vllm.v1.core.block_pool.BlockPool"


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


def check_workers_can_clear(engine: EngineCore) -> str | None:
    """Return why some worker cannot clear or read its cache right now, or None if all can."""
    return next(filter(None, call_workers(engine, worker_calls.check_can_clear)), None)


def distinct_limits(workers: list[WorkerStatus]) -> list[str]:
    return list(dict.fromkeys(limit for worker in workers for limit in worker["limits"]))
