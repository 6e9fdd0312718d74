"""Keeps a sliding window's blocks until the drafts that would leave them behind are accepted.

Before 0.26 an asynchronous scheduler moves the window as if every draft in flight were accepted.
After a rejection the request reads a block that is already free, and that kvscrub may have cleared.
"""

from collections.abc import Callable
from typing import Any

from kvscrub.integration.hooks import require
from kvscrub.plugin.patching import wrap


def prevent_early_frees(scheduler: Any) -> None:
    if not _frees_early() or not require(scheduler, "num_spec_tokens"):
        return
    requests = require(scheduler, "requests")

    def behind_settled_tokens(
        remove: Callable[..., None], request_id: str, computed: int, *args: Any, **kwargs: Any
    ) -> None:
        in_flight = requests[request_id].num_output_placeholders if request_id in requests else 0
        remove(request_id, max(0, computed - in_flight), *args, **kwargs)

    wrap(scheduler.kv_cache_manager.coordinator, "remove_skipped_blocks", behind_settled_tokens)


def _frees_early() -> bool:
    from vllm.v1.request import Request

    return "num_in_flight_tokens" not in Request.__init__.__code__.co_names
