"""Tracks whether sleep mode has taken a worker's cache memory."""

from collections.abc import Callable, Collection
from typing import ParamSpec, TypeVar

from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import Worker
from kvscrub.plugin.patching import wrap

P = ParamSpec("P")
R = TypeVar("R")

CACHE_TAG = "kv_cache"


class SleepTracker:
    """Watches the worker, because RL frameworks put workers to sleep without telling the engine."""

    def __init__(self) -> None:
        self.is_asleep = False
        self.has_woken = False
        """Whether the cache has woken since the engine last asked."""

    def watch(self, worker: Worker, after_wake: Callable[[], None]) -> None:
        """If sleep mode is on, a worker that lacks `sleep` or `wake_up` stops start-up."""
        self._after_wake = after_wake
        if probes.SLEEP.exists_on(worker) or worker.vllm_config.model_config.enable_sleep_mode:
            wrap(worker, "sleep", self._on_sleep)
            wrap(worker, "wake_up", self._on_wake_up)
        if probes.DISCARD.exists_on(worker):
            wrap(worker, "discard", self._on_discard)

    def _on_sleep(self, sleep: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        # Set the flag first, because vLLM's own checks can raise after it has unmapped the memory.
        self.is_asleep = True
        return sleep(*args, **kwargs)

    def _on_discard(self, discard: Callable[[Collection[str]], R], tags: Collection[str]) -> R:
        self.is_asleep |= CACHE_TAG in tags
        return discard(tags)

    def _on_wake_up(
        self, wake_up: Callable[[Collection[str] | None], R], tags: Collection[str] | None = None
    ) -> R:
        result = wake_up(tags)
        if self.is_asleep and (tags is None or CACHE_TAG in tags):
            self.is_asleep, self.has_woken = False, True
            self._after_wake()
        return result
