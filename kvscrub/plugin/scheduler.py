"""The scheduler's side: every block that the pool hands out goes on the step's list to zero."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from kvscrub.integration.hooks import require
from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.freeing import FreedBlocks
from kvscrub.plugin.patching import wrap


def list_new_blocks(scheduler: Any, with_groups: bool = False) -> None:
    """Wrap the instance, not the class, because platforms bring schedulers of their own.

    The pool is the one place that every group's allocations pass, and prefix hits do not.
    """
    new_ids: list[int] = []

    def record(get_new_blocks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        blocks = get_new_blocks(*args, **kwargs)
        new_ids.extend([block.block_id for block in blocks])
        return blocks

    def send(schedule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = schedule(*args, **kwargs)
        if new_ids:
            new_ids.extend(output.new_block_ids_to_zero or ())
            distinct = dict.fromkeys(new_ids)
            listed = _with_groups(distinct, output) if with_groups else list(distinct)
            output.new_block_ids_to_zero = listed
            new_ids.clear()
        return output

    wrap(require(scheduler, "kv_cache_manager.block_pool"), "get_new_blocks", record)
    wrap(scheduler, "schedule", send)


def list_freed_blocks(scheduler: Any, freed: FreedBlocks) -> None:
    """Comes after `list_new_blocks`, and adds to its list."""

    def send(schedule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # First, since a step can still read a block that its scheduling frees: a copy's source.
        block_ids = freed.take()
        output = schedule(*args, **kwargs)
        new_ids = output.new_block_ids_to_zero or ()
        block_ids.difference_update(new_ids)
        if not output.total_num_scheduled_tokens:
            # vLLM takes such steps while the cache is asleep, too.
            freed.put_back(block_ids)
        elif block_ids:
            listed = new_ids if isinstance(new_ids, StepIds) else StepIds(new_ids)
            listed.extend(block_ids)
            listed.num_freed = len(block_ids)
            output.new_block_ids_to_zero = listed
        return output

    wrap(scheduler, "schedule", send)


def block_tables(output: Any) -> list[Sequence[list[int]]]:
    """For each request whose blocks the step sends to the workers, its ids in each group."""
    tables = [request.block_ids for request in output.scheduled_new_reqs]
    return [*tables, *filter(None, output.scheduled_cached_reqs.new_block_ids)]


def _with_groups(new_ids: Collection[int], output: Any) -> StepIds:
    """Read from the tables, since a preemption can move a block to another group within a step."""
    listed = StepIds(new_ids)
    listed.groups = {
        block_id: group
        for table in block_tables(output)
        for group, block_ids in enumerate(table)
        for block_id in block_ids
        if block_id in new_ids
    }
    return listed
