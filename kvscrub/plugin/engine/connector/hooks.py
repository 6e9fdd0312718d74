"""Attaches what a `ConnectorPlan` asks for to the scheduler and its connector."""

from kvscrub.integration.connectors import Stores
from kvscrub.plugin.compat.protocols import Scheduler
from kvscrub.plugin.engine.connector.loads import UnorderedLoads, mark_steps_with_loads
from kvscrub.plugin.engine.connector.plan import ConnectorPlan
from kvscrub.plugin.engine.connector.releases import spare_blocks_taken_back, spare_early_releases
from kvscrub.plugin.engine.connector.stores import LMCacheFlusher, OffloadingFlusher, StoreFlusher


def hook_connector(scheduler: Scheduler, plan: ConnectorPlan) -> list[StoreFlusher]:
    """Return the flushers, for free mode. Call this before `send_new_blocks`.

    The hooks that edit a step's list run in the opposite order to the one in which they are added.
    """
    connector = plan.connector
    flushers: list[StoreFlusher] = [
        *map(OffloadingFlusher, plan.with_stores(Stores.LIKE_OFFLOADING)),
        *(LMCacheFlusher(scheduler, one) for one in plan.with_stores(Stores.LIKE_LMCACHE_MP)),
    ]
    if plan.with_untracked_stores:
        spare_blocks_taken_back(scheduler, connector)
    if plan.with_unordered_loads:
        UnorderedLoads(scheduler, connector, plan.with_unordered_loads)
    if plan.with_unflushed_stores:
        spare_early_releases(scheduler, connector)
    mark_steps_with_loads(scheduler, connector)
    return flushers
