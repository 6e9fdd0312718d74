"""Blocks that a request releases before it has finished.

When a request finishes, vLLM asks the connector whether its blocks may be reused. It does not ask
after a preemption, or when a sliding window or a recurrent layer has moved past a block.
"""

from collections.abc import Callable

from kvscrub.plugin.compat.engine import call_before_free_blocks, call_before_release
from kvscrub.plugin.compat.protocols import KVCacheBlock, Request, Scheduler
from kvscrub.plugin.engine.zero_list import ZeroList, ZeroListEditor
from kvscrub.plugin.patching import call_after, wrap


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
    released: set[int] = set()
    reused: set[int] = set()

    # Decide at allocation, because vLLM releases a new Mamba checkpoint within its own step.
    def note_allocation(blocks: list[KVCacheBlock]) -> None:
        reused.update(released.intersection(block.block_id for block in blocks))
        released.difference_update(block.block_id for block in blocks)

    def edit(zero_list: ZeroList) -> None:
        zero_list.spare(reused)
        reused.clear()

    call_after(scheduler.kv_cache_manager.block_pool, "get_new_blocks", note_allocation)
    call_on_early_release(scheduler, released.update)
    return edit


def remove_blocks_taken_back(scheduler: Scheduler) -> ZeroListEditor:
    """Do not clear a block that a request received and, by a preemption, lost in the same step.

    The connector never sees such a block, so it flushes none of its earlier stores, and the next
    step can give it to a load while this step's clear is still queued. Its prefix hash is dropped,
    because vLLM hashes a block when it allocates it, and a hit would read the old bytes.
    """
    manager = scheduler.kv_cache_manager
    received: list[int] = []
    # The request's block table would not do, because a Mamba checkpoint is in no table.
    by_request: dict[str, list[int]] = {}
    taken_back: set[int] = set()

    def note_allocation(blocks: list[KVCacheBlock]) -> None:
        block_ids = [block.block_id for block in blocks]
        received.extend(block_ids)
        taken_back.difference_update(block_ids)

    def allocate_and_note(
        allocate_slots: Callable[..., object], request: Request, *args: object, **kwargs: object
    ) -> object:
        start = len(received)
        result = allocate_slots(request, *args, **kwargs)
        if len(received) > start:
            by_request.setdefault(request.request_id, []).extend(received[start:])
        return result

    def note_release(request: Request) -> None:
        taken_back.update(by_request.pop(request.request_id, ()))

    def edit(zero_list: ZeroList) -> None:
        if taken_back:
            zero_list.remove(taken_back)
            manager.block_pool.evict_blocks(taken_back)
        received.clear()
        by_request.clear()
        taken_back.clear()

    call_after(manager.block_pool, "get_new_blocks", note_allocation)
    wrap(manager, "allocate_slots", allocate_and_note)
    call_before_release(scheduler, note_release)
    return edit
