"""The workers' counters, on vLLM's `/metrics`."""

import asyncio
import functools
from collections import defaultdict
from typing import Literal

from prometheus_client import Counter

from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.status import status_by_engine
from kvscrub.plugin.log import logger

_Unit = Literal["blocks", "bytes"]
_UNITS: tuple[_Unit, ...] = ("blocks", "bytes")


def start_polling(llm: AsyncLLM, interval_seconds: float) -> "asyncio.Task[None] | None":
    """Refresh the counters in the background, so that a scrape never waits for a step.

    Only the first API server polls, because Prometheus adds up the counters of all of them.
    """
    if llm.engine_core.client_index:
        return None
    return asyncio.create_task(_poll(llm, interval_seconds))


@functools.cache
def _counter(unit: _Unit) -> Counter:
    description = f"Cache {unit} that kvscrub has cleared."
    return Counter(f"kvscrub_{unit}_cleared", description, ["engine", "rank", "cause"])


@functools.cache
def _nan_counter() -> Counter:
    return Counter("kvscrub_nan_requests", "Requests that met a NaN, by outcome.", ["outcome"])


async def _poll(llm: AsyncLLM, interval_seconds: float) -> None:
    counted: dict[tuple[object, ...], int] = defaultdict(int)
    while not llm.errored:
        try:
            await _refresh(llm, counted)
        except Exception as error:
            logger.warning("kvscrub could not refresh its counters: %r", error)
        await asyncio.sleep(interval_seconds)


async def _refresh(llm: AsyncLLM, counted: dict[tuple[object, ...], int]) -> None:
    """Add what the workers have counted since the totals in `counted`, and update those."""

    def increase(key: tuple[object, ...], total: int) -> int:
        before, counted[key] = counted[key], total
        # An engine that was scaled away and back counts from zero again.
        return total - before if total >= before else total

    engines = list(llm.engine_core.engine_ranks_managed)
    for engine, workers in zip(engines, await status_by_engine(llm), strict=True):
        for outcome, total in workers[0]["nan_requests"].items():
            _nan_counter().labels(outcome).inc(increase((engine, outcome), total))
        for worker in workers:
            for cause, cleared in worker["cleared_by_cause"].items():
                labels = engine, worker["rank"], cause
                for unit in _UNITS:
                    _counter(unit).labels(*labels).inc(increase((unit, labels), cleared[unit]))
