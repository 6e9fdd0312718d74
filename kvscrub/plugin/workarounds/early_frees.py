"""Stops a sliding window from freeing a block that its request still needs.

Before 0.26, an asynchronous scheduler moves the window as if every draft in flight were accepted.
After a rejection, the request reads a block that is already free, which kvscrub may have cleared.

This can go when 0.26 is the oldest supported release.
"""

from collections.abc import Callable

from kvscrub.plugin.compat.features import scheduler_counts_tokens_in_flight
from kvscrub.plugin.compat.protocols import Scheduler


def is_needed(scheduler: Scheduler) -> bool:
    return bool(scheduler.num_spec_tokens) and not scheduler_counts_tokens_in_flight()


def ignore_tokens_in_flight(
    scheduler: Scheduler,
    remove_skipped_blocks: Callable[..., None],
    request_id: str,
    total_computed_tokens: int,
    *args: object,
    **kwargs: object,
) -> None:
    request = scheduler.requests.get(request_id)
    in_flight = request.num_output_placeholders if request else 0
    remove_skipped_blocks(request_id, max(0, total_computed_tokens - in_flight), *args, **kwargs)
