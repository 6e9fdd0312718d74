"""Keeps a clear away from the blocks that a connector's store may still have to read."""

from collections.abc import Iterable, Sequence

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.engine import (
    call_before_connector_metadata,
    call_before_release,
    remove_from_zero_list,
)
from kvscrub.plugin.compat.protocols import (
    KVCacheBlock,
    KVConnector,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.patching import call_after


class OffloadingStores:
    """Tells each `OffloadingConnector` of every block that a step is going to clear.

    Its stores hold no reference. It flushes them for the blocks that it sees a request receive,
    but it sees no freed block, none that a preemption takes back within the step, and in older
    releases none that another connector loads into.
    """

    def __init__(self, connector: KVConnector, members: Sequence[KVConnector]) -> None:
        self._schedulers = [require(member, "connector_scheduler") for member in members]
        for offloading in self._schedulers:
            require(offloading, probes.OFFLOADING_REUSED_BLOCKS.name)
            require(offloading, probes.OFFLOADING_REQUESTS.name)
        self._freed: list[int] = []
        call_before_connector_metadata(connector, self._give_notice)

    def flush_in_next_step(self, freed_ids: Iterable[int]) -> None:
        self._freed += freed_ids

    def may_read_freed_blocks(self) -> bool:
        """False once the connectors have ended every request's stores, and will start no more."""
        return any(map(probes.OFFLOADING_REQUESTS.read, self._schedulers))

    def _give_notice(self, step: SchedulerOutput) -> None:
        for offloading in self._schedulers:
            reused: set[int] = require(offloading, probes.OFFLOADING_REUSED_BLOCKS.name)
            reused.update(step.new_block_ids_to_zero or (), self._freed)
        self._freed.clear()


class PreemptedBlocks:
    """Takes a preempted request's blocks off the list while a store from them is not flushed.

    A block that a request received and lost within one step is in no block table, so no connector
    flushes its earlier stores. With `until_reused`, for a connector that never flushes, a block is
    also spared when the next request receives it.
    """

    def __init__(self, scheduler: Scheduler, connector: KVConnector, until_reused: bool) -> None:
        self._get_block_ids = scheduler.kv_cache_manager.get_block_ids
        self._until_reused = until_reused
        self._preempted: set[int] = set()
        self._to_spare: set[int] = set()
        call_before_release(scheduler, self._note_release)
        call_after(scheduler.kv_cache_manager.block_pool, "get_new_blocks", self._note_reuse)
        call_before_connector_metadata(connector, self._edit_step)

    def _note_release(self, request: Request) -> None:
        # For a finished request, vLLM has asked the connector whether its blocks may be reused.
        if not request.is_finished():
            tables = self._get_block_ids(request.request_id)
            self._to_spare.update(*tables)
            if self._until_reused:
                self._preempted.update(*tables)

    def _note_reuse(self, blocks: list[KVCacheBlock]) -> None:
        reused = {block.block_id for block in blocks}
        self._to_spare -= reused
        self._to_spare |= reused & self._preempted
        self._preempted -= reused

    def _edit_step(self, step: SchedulerOutput) -> None:
        remove_from_zero_list(step, self._to_spare)
        self._to_spare.clear()
