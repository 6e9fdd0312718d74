"""Puts every block that the pool hands out on the step's list of blocks to zero."""

from collections.abc import Collection

from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.engine import block_tables
from kvscrub.plugin.compat.protocols import KVCacheBlock, Scheduler, SchedulerOutput
from kvscrub.plugin.patching import call_after


def send_new_blocks(scheduler: Scheduler, with_groups: bool) -> None:
    """From now on, add the blocks that each step allocates to its `new_block_ids_to_zero`.

    Every cache group allocates through `get_new_blocks`, and a prefix hit never does. The hooks
    go on the instances and not on the classes, because platforms bring schedulers of their own.
    """
    new_ids: list[int] = []

    def record(blocks: list[KVCacheBlock]) -> None:
        new_ids.extend([block.block_id for block in blocks])

    def add_to_step(step: SchedulerOutput) -> None:
        if new_ids:
            new_ids.extend(step.new_block_ids_to_zero or ())
            distinct = dict.fromkeys(new_ids)
            listed = _with_groups(distinct, step) if with_groups else list(distinct)
            step.new_block_ids_to_zero = listed
            new_ids.clear()

    call_after(scheduler.kv_cache_manager.block_pool, "get_new_blocks", record)
    call_after(scheduler, "schedule", add_to_step)


def _with_groups(new_ids: Collection[int], step: SchedulerOutput) -> StepIds:
    """Find the cache group that received each id.

    Read it from the step's block tables, and not at allocation: after a preemption, a block can
    go to a second group within the same step.
    """
    listed = StepIds(new_ids)
    listed.groups = {
        block_id: group
        for table in block_tables(step)
        for group, block_ids in enumerate(table)
        for block_id in block_ids
        if block_id in new_ids
    }
    return listed
