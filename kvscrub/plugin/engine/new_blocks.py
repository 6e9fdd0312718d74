"""Puts every block that the pool hands out on the step's list of blocks to zero."""

from collections.abc import Callable, Sequence

from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.engine import block_tables, call_before_connector_metadata
from kvscrub.plugin.compat.protocols import KVCacheBlock, Scheduler, SchedulerOutput
from kvscrub.plugin.engine.zero_list import ZeroList, ZeroListEditor
from kvscrub.plugin.patching import call_after, hold_original


def send_new_blocks(
    scheduler: Scheduler, with_groups: bool, editors: Sequence[ZeroListEditor]
) -> None:
    """From now on, add the blocks that each step allocates to its `new_block_ids_to_zero`.

    Every cache group allocates through `get_new_blocks`, and a prefix hit never does. The hooks
    go on the instances and not on the classes, because platforms bring schedulers of their own.
    Beside a KV connector, each of `editors` is called once in every step, in the order given.
    """
    new_ids: list[int] = []
    originals, get_self = hold_original(scheduler, "schedule")

    def record(blocks: list[KVCacheBlock]) -> None:
        new_ids.extend([block.block_id for block in blocks])

    def add_to_step(scheduler_output: SchedulerOutput) -> None:
        if new_ids:
            new_ids.extend(scheduler_output.new_block_ids_to_zero or ())
            scheduler_output.new_block_ids_to_zero = list(dict.fromkeys(new_ids))
            new_ids.clear()

    def edit_and_add_to_step(scheduler_output: SchedulerOutput) -> None:
        zero_list = ZeroList(scheduler_output, new_ids)
        new_ids.clear()
        for edit in editors:
            edit(zero_list)
        zero_list.write_to_step()

    # Not `call_after`: most steps allocate nothing, and each call shows in a small model's speed.
    def schedule(*args: object, **kwargs: object) -> SchedulerOutput:
        step: SchedulerOutput = originals.schedule(get_self(), *args, **kwargs)
        if new_ids:
            add_to_step(step)
        return step

    call_after(scheduler.kv_cache_manager.block_pool, "get_new_blocks", record)
    if (connector := scheduler.get_kv_connector()) is not None:
        # Some connectors read the list while they build their metadata, so complete it first.
        call_before_connector_metadata(connector, edit_and_add_to_step if editors else add_to_step)
    vars(scheduler)["schedule"] = schedule
    if with_groups:
        call_after(scheduler, "schedule", _add_groups)


def clear_in_every_group_if(scheduler: Scheduler, is_needed: Callable[[], bool]) -> None:
    """Where groups have separate memory, have a step erase what a block held in its last group.

    Once a request holds the block, forget and retention can no longer clear it.
    """

    def mark(step: SchedulerOutput) -> None:
        if isinstance(step.new_block_ids_to_zero, StepIds) and is_needed():
            step.new_block_ids_to_zero.in_every_group = True

    call_after(scheduler, "schedule", mark)


def _add_groups(step: SchedulerOutput) -> None:
    """Find the cache group that received each listed id.

    Read it from the step's block tables, and not at allocation: after a preemption, a block can
    go to a second group within the same step.
    """
    if not step.new_block_ids_to_zero:
        return
    listed = step.new_block_ids_to_zero = StepIds.of(step.new_block_ids_to_zero)
    new_ids = set(listed)
    listed.groups = dict(listed.groups) | {
        block_id: group
        for table in block_tables(step)
        for group, block_ids in enumerate(table)
        for block_id in block_ids
        if block_id in new_ids
    }
