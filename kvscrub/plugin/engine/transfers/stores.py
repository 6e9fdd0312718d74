"""Makes a connector end its stores from a block in the step that clears it, before the clear.

When a request finishes, vLLM asks the connector whether its blocks may be reused. It does not ask
after a preemption, or when a sliding window or a recurrent layer has moved past a block. This
module calls that an early release.

- An `OffloadingConnector` flushes for the blocks that it sees a request receive. It sees no freed
  block. Older releases also miss those that a preemption takes back within the step, and those
  that another connector loads into. So it is told that every block to be cleared is being reused.
- An `LMCacheMPConnector` flushes only after a preemption, so it is asked to when a step clears any
  block that was released early. A flush waits for the device, so it is asked only if a store may
  be running.
- Some connectors cannot be made to flush. A block that was released early is then not cleared.
"""

from collections.abc import Callable

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_internals
from kvscrub.plugin.compat.connector_internals import LMCACHE_FLUSH
from kvscrub.plugin.compat.connectors import metadata_by_member
from kvscrub.plugin.compat.protocols import KVCacheBlock, Request, Scheduler, SchedulerOutput
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan


class StoreFlusher:
    def __init__(self, scheduler: Scheduler, plan: ConnectorPlan) -> None:
        self._scheduler, self._plan = scheduler, plan
        self._watches_early_releases = bool(plan.like_lmcache or plan.with_unflushed_stores)
        self._of_finished: set[int] = set()
        """The blocks of finished requests that have yet to return to the pool."""
        self._just_finished: set[int] = set()
        """The blocks of the requests that have finished since the last step was scheduled."""
        self._unflushable: set[int] = set()
        """The blocks that were released early, and have not been handed out since."""
        self._reused_unflushable: set[int] = set()
        self._lmcache_may_be_storing = False
        self._lmcache_released: set[int] = set()
        """The blocks that were released early since LMCache's last flush."""
        self.flush_again = False
        """Whether LMCache's last flush may have been lost with its step."""

    def may_read_free_blocks(self) -> bool:
        if any(map(connector_internals.offloaded_requests, self._plan.like_offloading)):
            return True
        # With LMCache, the scheduler keeps a finished request until its stores have ended.
        return bool(self._lmcache_released and self._scheduler.requests)

    def blocks_to_postpone(self) -> set[int]:
        """A request's last stores start only in the step after its end. A flush would drop them."""
        postponed: set[int] = set()
        for member, can_cancel in self._plan.with_lossy_flush.items():
            if connector_internals.offloaded_requests(member):
                postponed |= self._just_finished
                if can_cancel:
                    postponed.update(connector_internals.blocks_being_offloaded(member))
        return postponed

    def take_unflushable(self) -> set[int]:
        """Return those of the step's new blocks that a store may still be reading."""
        reused, self._reused_unflushable = self._reused_unflushable, set()
        return reused

    def build_with_flush(
        self, build: Callable[[SchedulerOutput], object], step: SchedulerOutput, cleared: list[int]
    ) -> object:
        self._just_finished.clear()
        for member in self._plan.like_offloading if cleared else ():
            connector_internals.blocks_reused_in_step(member).update(cleared)
        metadata = build(step)
        if self._plan.like_lmcache:
            self._flush_lmcache(metadata, cleared)
        return metadata

    def note_allocated(self, block_ids: set[int]) -> None:
        """Decide now, because vLLM releases a new Mamba checkpoint within its own step."""
        self._reused_unflushable |= self._unflushable & block_ids
        self._unflushable -= block_ids

    def note_release(self, request: Request) -> None:
        if request.is_finished() and (self._watches_early_releases or self._plan.with_lossy_flush):
            tables = self._scheduler.kv_cache_manager.get_block_ids(request.request_id)
            self._just_finished.update(*tables)
            if self._watches_early_releases:
                self._of_finished.update(*tables)

    def note_freed(self, blocks: list[KVCacheBlock]) -> None:
        if not self._watches_early_releases:
            return
        freed = {block.block_id for block in blocks}
        early = freed - self._of_finished
        self._of_finished -= freed
        if self._lmcache_may_be_storing:
            self._lmcache_released |= early
        if self._plan.with_unflushed_stores:
            self._unflushable |= early

    def _flush_lmcache(self, metadata: object, cleared: list[int]) -> None:
        by_member = metadata_by_member(self._plan.outermost[0], metadata)
        all_metadata = [by_member[member] for member in self._plan.like_lmcache]
        if (
            self.flush_again
            or not self._lmcache_released.isdisjoint(cleared)
            or any(require(one, LMCACHE_FLUSH) for one in all_metadata)
        ):
            for one in all_metadata:
                setattr(one, LMCACHE_FLUSH, True)
            self._lmcache_released.clear()
            self._lmcache_may_be_storing = self.flush_again = False
        # These are the step's own transfers, which start after its flush.
        self._lmcache_may_be_storing |= any(require(one, "requests") for one in all_metadata)
