"""The scheduler's side: every block that the pool hands out goes on the step's list to zero."""

from collections.abc import Callable
from typing import Any

from kvscrub.plugin.patching import require, wrap


def list_new_blocks(scheduler: Any) -> None:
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
            output.new_block_ids_to_zero = list(dict.fromkeys(new_ids))
            new_ids.clear()
        return output

    wrap(require(scheduler, "kv_cache_manager.block_pool"), "get_new_blocks", record)
    wrap(scheduler, "schedule", send)
