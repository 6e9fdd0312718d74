"""Logs and counts each request that met a NaN, once its outcome is known."""

import math
import time
from collections import deque
from collections.abc import Callable

from kvscrub.plugin.compat.protocols import WorkerGroup
from kvscrub.plugin.engine.recovery.blocks import Block, Scan
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.nan import Outcome
from kvscrub.plugin.messages.rpc import call_workers

MOST_LINES, PER_SECONDS = 20, 60
FAILURES_TO_SUSPECT_MODEL = 3
_MOST_ID_CHARACTERS = 200


def describe_origin(scan: Scan, block: Block | None, hit_tokens: int, loaded_tokens: int) -> str:
    """Say where the first non-finite value is. `hit_tokens` includes those that were loaded."""
    if block is None:
        searched = "its blocks" if scan.is_complete else "the layers that could be searched"
        return f"no non-finite value in {searched}"
    if block.end > hit_tokens:
        source = "which did not come from the prefix cache"
    elif block.end > hit_tokens - loaded_tokens:
        source = "which the KV connector loaded"
    else:
        source = "which came from the prefix cache"
    layer = scan.non_finite[block.block_id]
    return (
        f"first in layer {layer.name} on rank {layer.rank}, in block {block.block_id} "
        f"(tokens {block.start} to {block.end - 1}), {source}"
    )


def quote(request_id: str) -> str:
    """A client chooses part of the id."""
    return repr(request_id[:_MOST_ID_CHARACTERS])


class LimitedLog:
    """Writes at most `MOST_LINES` in `PER_SECONDS`, and says how many it has left out."""

    def __init__(self) -> None:
        self._times_of_lines: deque[float] = deque(maxlen=MOST_LINES)
        self._num_unlogged = 0

    def warn(self, describe: Callable[[], str]) -> None:
        now, times = time.monotonic(), self._times_of_lines
        if len(times) == MOST_LINES and now - times[0] < PER_SECONDS:
            self._num_unlogged += 1
            return
        times.append(now)
        unlogged, self._num_unlogged = self._num_unlogged, 0
        about_others = f" {unlogged} earlier ones were not logged." if unlogged else ""
        logger.warning("%s%s", describe(), about_others)


class Reporter:
    def __init__(self) -> None:
        self._log = LimitedLog()
        self._uncounted: list[Outcome] = []

    def report(self, request_id: str, origin: str, outcome: Outcome) -> None:
        self._uncounted.append(outcome)
        self._log.warn(
            lambda: (
                f"kvscrub: NaN in request {quote(request_id)}: {origin}. Outcome: {outcome.value}."
            )
        )

    def send_counts(self, workers: WorkerGroup) -> None:
        """The workers keep the counts, because they answer `kvscrub.status`."""
        if self._uncounted:
            outcomes, self._uncounted = self._uncounted, []
            call_workers(workers, worker_calls.count_nan_requests, outcomes)


class FailureStreak:
    """Says what to suspect when requests keep failing on a NaN, and none gets an answer."""

    def __init__(self) -> None:
        self.length = 0
        """The requests that have failed since the last sound output. The caller resets it."""
        self._time_of_line = -math.inf

    def extend(self, num_failures: int) -> None:
        self.length += num_failures
        now = time.monotonic()
        if self.length < FAILURES_TO_SUSPECT_MODEL or now - self._time_of_line < PER_SECONDS:
            return
        self._time_of_line = now
        logger.error(
            "kvscrub: the last %d requests all failed on a NaN, and no other got a token in "
            "between. Unless they share a prompt or a LoRA adapter, suspect the model and not the "
            "cache: a bad checkpoint or weight update, weights that were not reloaded after sleep, "
            "an overflow in this dtype or quantization, or a faulty device. To benchmark with "
            "dummy weights that compute NaN, set KVSCRUB_ON_NAN=off.",
            self.length,
        )
