"""Reasons not to clear that only the engine core can see."""

from kvscrub.plugin.compat.protocols import EngineCore, Scheduler
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers


def scheduler_limits(scheduler: Scheduler) -> list[str]:
    """Describe each reason why a block id from this scheduler may not be safe to clear."""
    pool = scheduler.kv_cache_manager.block_pool
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    if any(manager.block_pool is not pool for manager in managers):
        return ["the scheduler hands out blocks from more than one pool"]
    return []


def check_workers_can_clear(engine: EngineCore) -> str | None:
    """Return why some worker cannot clear or read its cache right now, or None if all can."""
    return next(filter(None, call_workers(engine, worker_calls.check_can_clear)), None)
