"""Blocks that a request releases before it has finished.

When a request finishes, vLLM asks the connector whether its blocks may be reused. It does not ask
after a preemption, or when a sliding window or a recurrent layer has moved past a block.
"""

from collections.abc import Callable

from kvscrub.plugin.compat.engine import (
    call_before_connector_metadata,
    call_before_free_blocks,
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


def call_on_early_release(scheduler: Scheduler, callback: Callable[[list[int]], None]) -> None:
    """Call `callback(block_ids)` when blocks lose a reference that was not a finished request's."""
    manager = scheduler.kv_cache_manager
    of_finished: set[int] = set()

    def note_finish(request: Request) -> None:
        if request.is_finished():
            of_finished.update(*manager.get_block_ids(request.request_id))

    def report_others(block_ids: list[int]) -> None:
        callback([block_id for block_id in block_ids if block_id not in of_finished])
        of_finished.difference_update(block_ids)

    call_before_release(scheduler, note_finish)
    call_before_free_blocks(manager.block_pool, report_others)


def spare_early_releases(scheduler: Scheduler, connector: KVConnector) -> None:
    """For a connector that never flushes: do not clear such a block when it is next handed out."""
    released: set[int] = set()

    def edit_step(step: SchedulerOutput) -> None:
        to_spare = released.intersection(step.new_block_ids_to_zero or ())
        remove_from_zero_list(step, to_spare)
        released.difference_update(to_spare)

    call_on_early_release(scheduler, released.update)
    call_before_connector_metadata(connector, edit_step)


def spare_blocks_taken_back(scheduler: Scheduler, connector: KVConnector) -> None:
    """Do not clear a block that a request received and, by a preemption, lost in the same step.

    Such a block is in no block table, so the connector flushes none of its earlier stores.
    """
    manager = scheduler.kv_cache_manager
    taken_back: set[int] = set()

    def note_release(request: Request) -> None:
        taken_back.update(*manager.get_block_ids(request.request_id))

    def note_reuse(blocks: list[KVCacheBlock]) -> None:
        taken_back.difference_update(block.block_id for block in blocks)

    def edit_step(step: SchedulerOutput) -> None:
        remove_from_zero_list(step, taken_back)
        taken_back.clear()

    call_before_release(scheduler, note_release)
    call_after(manager.block_pool, "get_new_blocks", note_reuse)
    call_before_connector_metadata(connector, edit_step)
