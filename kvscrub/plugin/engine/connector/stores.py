"""Makes a connector end its stores from a block in the step that clears it, before the clear."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.connector_internals import LMCACHE_FLUSH, blocks_reused_in_step
from kvscrub.plugin.compat.engine import call_before_connector_metadata, call_before_release
from kvscrub.plugin.compat.protocols import KVConnector, Request, Scheduler, SchedulerOutput
from kvscrub.plugin.engine.connector.releases import call_on_early_release
from kvscrub.plugin.patching import wrap


class StoreFlusher(ABC):
    """For a connector whose stores hold no reference, and which `handle_preemptions` can flush."""

    def __init__(self) -> None:
        self._freed: list[int] = []

    def flush_in_next_step(self, freed_ids: Iterable[int]) -> None:
        """Flush for these blocks too, which free mode adds to the step after it is built."""
        self._freed += freed_ids

    @abstractmethod
    def may_read_freed_blocks(self) -> bool:
        """Whether a store may be reading a free block for which no step has flushed yet."""

    def blocks_to_postpone(self) -> set[int]:
        """Return the blocks that free mode should clear later, so that their stores can end."""
        return set()

    def _take_blocks_to_clear(self, step: SchedulerOutput) -> list[int]:
        freed, self._freed = self._freed, []
        return [*(step.new_block_ids_to_zero or ()), *freed]


class OffloadingFlusher(StoreFlusher):
    """Tells an `OffloadingConnector` that every block that a step will clear is being reused.

    By itself it flushes for the blocks that it sees a request receive. It sees no freed block.
    Older releases also miss those that a preemption takes back within the step, and those that
    another connector loads into.
    """

    def __init__(self, connector: KVConnector) -> None:
        super().__init__()
        self._offloading: object = require(connector, "connector_scheduler")
        self._connector: KVConnector = weakref.proxy(connector)
        call_before_connector_metadata(connector, self._report_reuse)

    def may_read_freed_blocks(self) -> bool:
        # It tracks a request until the last of its stores has ended.
        return bool(connector_probes.OFFLOADING_REQUESTS.read(self._offloading))

    def _report_reuse(self, scheduler_output: SchedulerOutput) -> None:
        if scheduler_output.new_block_ids_to_zero or self._freed:
            reused = blocks_reused_in_step(self._connector)
            reused.update(self._take_blocks_to_clear(scheduler_output))


class PostponingFlusher(OffloadingFlusher):
    """Postpones a freed block's clear until its store has started, because a flush would drop it.

    With `until_stored`, it waits for the store's end, for a back end whose flush can cancel one.
    """

    def __init__(self, scheduler: Scheduler, connector: KVConnector, until_stored: bool) -> None:
        super().__init__(connector)
        self._until_stored = until_stored
        self._get_block_ids = scheduler.kv_cache_manager.get_block_ids
        self._just_finished: set[int] = set()
        """The connector starts a request's last stores only in the step after it has finished."""
        call_before_release(scheduler, self._note_release)
        call_before_connector_metadata(connector, lambda step: self._just_finished.clear())

    def blocks_to_postpone(self) -> set[int]:
        if not self.may_read_freed_blocks():
            return set()
        in_stores = require(self._offloading, connector_probes.OFFLOADING_BLOCKS_IN_STORES.name)
        return self._just_finished.union(in_stores if self._until_stored else ())

    def _note_release(self, request: Request) -> None:
        if request.is_finished():
            self._just_finished.update(*self._get_block_ids(request.request_id))


class LMCacheFlusher(StoreFlusher):
    """Asks an `LMCacheMPConnector` to flush when a step clears a block that was released early.

    By itself it flushes only after a preemption, and not when a sliding window or a recurrent
    layer releases a block. A flush waits for the device, so ask only if a store may be running.
    """

    def __init__(self, scheduler: Scheduler, connector: KVConnector) -> None:
        super().__init__()
        self._requests = scheduler.requests
        self._may_be_storing = False
        self._released: set[int] = set()
        call_on_early_release(scheduler, self._note_release)
        wrap(connector, "build_connector_meta", self._build_with_flush)

    def may_read_freed_blocks(self) -> bool:
        # The scheduler keeps a finished request until its stores have ended.
        return bool(self._released and self._requests)

    def _note_release(self, block_ids: list[int]) -> None:
        if self._may_be_storing:
            self._released.update(block_ids)

    def _build_with_flush(
        self, build: Callable[[SchedulerOutput], object], scheduler_output: SchedulerOutput
    ) -> object:
        metadata = build(scheduler_output)
        clears_released = not self._released.isdisjoint(
            self._take_blocks_to_clear(scheduler_output)
        )
        if require(metadata, LMCACHE_FLUSH) or clears_released:
            setattr(metadata, LMCACHE_FLUSH, True)
            self._released.clear()
            self._may_be_storing = False
        # These are the step's own transfers, which start after its flush.
        self._may_be_storing |= bool(require(metadata, "requests"))
        return metadata
