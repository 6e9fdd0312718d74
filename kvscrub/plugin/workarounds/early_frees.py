"""Stops a sliding window from freeing a block that its request still needs.

Before 0.26, an asynchronous scheduler moves the window as if every draft in flight were accepted.
After a rejection, the request reads a block that is already free, which kvscrub may have cleared.

This can go when 0.26 is the oldest supported release.
"""

from collections.abc import Callable, Mapping
from typing import Concatenate, ParamSpec

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.features import scheduler_counts_tokens_in_flight
from kvscrub.plugin.compat.protocols import Request, Scheduler
from kvscrub.plugin.patching import wrap

P = ParamSpec("P")


def prevent_early_frees(scheduler: Scheduler) -> None:
    """Before 0.26, keep a sliding window's blocks until the drafts in flight are accepted."""
    if scheduler_counts_tokens_in_flight() or not require(scheduler, "num_spec_tokens"):
        return
    requests: Mapping[str, Request] = require(scheduler, "requests")

    def ignore_tokens_in_flight(
        remove_skipped_blocks: Callable[Concatenate[str, int, P], None],
        request_id: str,
        total_computed_tokens: int,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        in_flight = requests[request_id].num_output_placeholders if request_id in requests else 0
        accepted = max(0, total_computed_tokens - in_flight)
        remove_skipped_blocks(request_id, accepted, *args, **kwargs)

    wrap(scheduler.kv_cache_manager.coordinator, "remove_skipped_blocks", ignore_tokens_in_flight)
