"""Whether a worker's cache has memory behind it."""

from collections.abc import Callable, Collection
from typing import Any

from kvscrub.plugin import releases
from kvscrub.plugin.patching import wrap

_CACHE_TAG = "kv_cache"


class SleepWatch:
    """In the worker, because RL frameworks put workers to sleep without telling the engine."""

    def __init__(self, worker: Any) -> None:
        self._is_asleep = False
        if hasattr(worker, "sleep"):
            wrap(worker, "sleep", self._sleep)
            wrap(worker, "wake_up", self._wake_up)
        if hasattr(worker, "discard"):
            wrap(worker, "discard", self._discard)

    def why_cache_is_away(self, worker: Any) -> str | None:
        if self._is_asleep:
            return "the cache is asleep; wake it up first"
        if releases.is_cache_lent(worker):
            return "the cache's memory is lent to a weight update; finish the update first"
        return None

    def _sleep(self, sleep: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # First, since vLLM's own checks can fail after it has unmapped the memory.
        self._is_asleep = True
        return sleep(*args, **kwargs)

    def _discard(self, discard: Callable[..., Any], tags: Collection[str]) -> Any:
        self._is_asleep |= _CACHE_TAG in tags
        return discard(tags)

    def _wake_up(self, wake_up: Callable[..., Any], tags: Collection[str] | None = None) -> Any:
        result = wake_up(tags)
        if tags is None or _CACHE_TAG in tags:
            self._is_asleep = False
        return result
