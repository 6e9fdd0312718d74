"""Attaches what a `ConnectorPlan` asks for to the scheduler and its connector."""

from kvscrub.integration.connectors import Stores
from kvscrub.plugin.compat.protocols import Scheduler
from kvscrub.plugin.engine.connector.loads import UnorderedLoads, mark_steps_with_loads
from kvscrub.plugin.engine.connector.plan import ConnectorPlan
from kvscrub.plugin.engine.connector.releases import remove_blocks_taken_back, spare_early_releases
from kvscrub.plugin.engine.connector.stores import (
    LMCacheFlusher,
    OffloadingFlusher,
    PostponingFlusher,
    StoreFlusher,
)
from kvscrub.plugin.engine.zero_list import ZeroListEditor
from kvscrub.plugin.workarounds.hybrid_hits import use_hits_common_to_all_groups
from kvscrub.plugin.workarounds.offloading_reset import allow_reset_during_stores


def apply_connector_workarounds(scheduler: Scheduler, plan: ConnectorPlan) -> None:
    for member in plan.with_stores(Stores.LIKE_OFFLOADING):
        allow_reset_during_stores(member)
    # A NIXL decode node always loads the state, and would lose its attention layers' local hits.
    if not plan.always_loads_state:
        use_hits_common_to_all_groups(scheduler)


def order_clears_with_transfers(
    scheduler: Scheduler, plan: ConnectorPlan, with_groups: bool
) -> list[StoreFlusher]:
    """Make each step flush the stores that its clear would erase, and tell workers of its loads.

    Return the flushers, for free mode. Call this before `send_new_blocks`, so that they see a
    step's whole list.
    """
    mark_steps_with_loads(plan.connector, with_groups, keep_listed=not plan.with_unordered_loads)
    return [
        *(
            PostponingFlusher(scheduler, one, until_stored=one in plan.with_cancelling_flush)
            if one in plan.with_cancelling_flush + plan.with_dropping_flush
            else OffloadingFlusher(one)
            for one in plan.with_stores(Stores.LIKE_OFFLOADING)
        ),
        *(LMCacheFlusher(scheduler, one) for one in plan.with_stores(Stores.LIKE_LMCACHE_MP)),
    ]


def track_blocks_to_spare(scheduler: Scheduler, plan: ConnectorPlan) -> list[ZeroListEditor]:
    """Return the functions that keep a block off a step's list when no order makes it safe."""
    editors: list[ZeroListEditor] = []
    if plan.with_unflushed_stores:
        editors.append(spare_early_releases(scheduler))
    if plan.with_unordered_loads:
        editors.append(UnorderedLoads(scheduler, plan.connector, plan.with_unordered_loads).edit)
    if plan.with_untracked_transfers:
        editors.append(remove_blocks_taken_back(scheduler))
    return editors
