"""Blocks that a request releases before it has finished.

When a request finishes, vLLM asks the connector whether its blocks may be reused. It does not ask
after a preemption, or when a sliding window or a recurrent layer has moved past a block.
"""

from collections.abc import Callable

from kvscrub.plugin.compat.engine import call_before_free_blocks, call_before_release
from kvscrub.plugin.compat.protocols import KVCacheBlock, Request, Scheduler
from kvscrub.plugin.engine.zero_list import ZeroList, ZeroListEditor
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


def spare_early_releases(scheduler: Scheduler) -> ZeroListEditor:
    """Spare a block that an unfinished request released, when its next owner receives it.

    This is for a connector that may still be storing the block, and cannot be made to finish.
    """
    blocks = scheduler.kv_cache_manager.block_pool.blocks
    released: set[int] = set()

    def edit(zero_list: ZeroList) -> None:
        to_spare = released & zero_list.added
        zero_list.spare(to_spare)
        # A block that a preemption took back within this step has had no new owner yet.
        released.difference_update(i for i in to_spare if blocks[i].ref_cnt)

    call_on_early_release(scheduler, released.update)
    return edit


def remove_blocks_taken_back(scheduler: Scheduler) -> ZeroListEditor:
    """Do not clear a block that a request received and, by a preemption, lost in the same step.

    Such a block is in no block table, so the connector flushes none of its earlier stores, and the
    next step can give it to a load while this step's clear is still queued. Its prefix hash is
    dropped, because vLLM hashes a block when it allocates it, and a hit would read the old bytes.
    """
    manager = scheduler.kv_cache_manager
    received: set[int] = set()
    taken_back: set[int] = set()

    def note_allocation(blocks: list[KVCacheBlock]) -> None:
        block_ids = [block.block_id for block in blocks]
        received.update(block_ids)
        taken_back.difference_update(block_ids)

    def note_release(request: Request) -> None:
        for table in manager.get_block_ids(request.request_id) if received else ():
            taken_back.update(received.intersection(table))

    def edit(zero_list: ZeroList) -> None:
        if taken_back:
            zero_list.remove(taken_back)
            manager.block_pool.evict_blocks(taken_back)
        received.clear()
        taken_back.clear()

    call_after(manager.block_pool, "get_new_blocks", note_allocation)
    call_before_release(scheduler, note_release)
    return edit
