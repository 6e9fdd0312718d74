"""The workers' protection, settings and counters, on vLLM's `/metrics`.

The values stay in memory. Under `PROMETHEUS_MULTIPROC_DIR`, a `Gauge` or a `Counter` would write
them to a file, from which no series can be removed, and which outlives a killed process. The next
server would show them as its own, even one without kvscrub. Every API server polls all the engines,
so whichever takes a scrape can answer it alone.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from typing import NamedTuple

from prometheus_client import REGISTRY, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.patching import wrap_method

_PREFIX = "kvscrub_"
_GAUGES = {
    "info": "Always 1. The labels are kvscrub's version and the settings in force.",
    "protected": "1 if every block is zero when a request receives it, and otherwise 0.",
    "untested_release": (
        "1 if kvscrub is not tested with this release of vLLM or of the vendor's port."
    ),
    "cached_blocks": "Blocks that only the prefix cache keeps.",
    "oldest_cached_seconds": "The longest time for which a cached block has been unused.",
    "retention_seconds": "The time after which an unused cached block is erased.",
    "pauses": "Resets that keep the engine paused.",
    "oldest_pause_seconds": "The longest time for which a reset has kept the engine paused.",
}
_COUNTERS = {
    "blocks_cleared": "Cache blocks that kvscrub has cleared.",
    "bytes_cleared": "Cache bytes that kvscrub has cleared.",
    "nan_requests": "Requests that met a NaN, by outcome.",
    "blocks_verified": "Comparisons of a block with its checksum.",
    "corrupt_blocks": "Blocks that did not match their checksums.",
    "unverified_loads": "KV connector loads that had no checksum to be compared with.",
    "unsalted_requests": "Requests that had no cache_salt.",
}


class _Series(NamedTuple):
    name: str
    labels: tuple[tuple[str, str], ...]


def _series(name: str, /, **labels: object) -> _Series:
    return _Series(name, tuple((label, str(value)) for label, value in labels.items()))


class _Collector(Collector):
    """There is one in a process, so the counters go on when an `AsyncLLM` replaces another."""

    def __init__(self) -> None:
        self.counts: Counter[_Series] = Counter()
        self.shown: Mapping[_Series, float] = {}
        """It is replaced and never changed, because a scrape reads it from another thread."""

    def collect(self) -> Iterable[Metric]:
        metrics = {
            name: Metric(_PREFIX + name, description, kind)
            for kind, descriptions in (("gauge", _GAUGES), ("counter", _COUNTERS))
            for name, description in descriptions.items()
        }
        for (name, labels), value in self.shown.items():
            suffix = "_total" if name in _COUNTERS else ""
            metrics[name].add_sample(_PREFIX + name + suffix, dict(labels), value)
        return metrics.values()

    def add_to_files(
        self, read_files: Callable[[Collector], Iterable[Metric]], reader: Collector
    ) -> Iterable[Metric]:
        """A folder that was never wiped can hold an older kvscrub's series, which would clash."""
        others = [metric for metric in read_files(reader) if not metric.name.startswith(_PREFIX)]
        return [*others, *self.collect()]


@functools.cache
def _register_collector() -> _Collector:
    REGISTRY.register(collector := _Collector())
    # With that folder, vLLM serves a registry that it keeps to itself, and that only reads files.
    wrap_method(MultiProcessCollector, "collect", collector.add_to_files)
    return collector


class Exporter:
    def __init__(self) -> None:
        self._collector = _register_collector()
        self._version = metadata.version("kvscrub")
        self._totals: Counter[tuple[_Series, int]] = Counter()
        self._shown: dict[_Series, float] = {}

    def export(self, by_engine: Mapping[int, list[WorkerStatus]]) -> None:
        """Show the series of these engines, and no others."""
        shown: dict[_Series, float] = {}
        for engine, workers in by_engine.items():
            shown.update(_gauges(engine, workers, self._version))
            for series, total in _counters(engine, workers):
                shown[series] = self._advance(series, engine, total)
        self._collector.shown = self._shown = shown

    def export_unprotected(self) -> None:
        """For when the engines give no status."""
        self._collector.shown = {
            series: 0 if series.name == "protected" else value
            for series, value in self._shown.items()
        }

    def _advance(self, series: _Series, engine: int, total: int) -> int:
        """Add what the engine has counted since its last total, and return the counter's value."""
        before, self._totals[series, engine] = self._totals[series, engine], total
        # An engine that was scaled away and back counts from zero again.
        self._collector.counts[series] += total - before if total >= before else total
        return self._collector.counts[series]


def _gauges(
    engine: int, workers: list[WorkerStatus], version: str
) -> Iterator[tuple[_Series, float]]:
    for worker in workers:
        labels = {"engine": engine, "rank": worker["rank"]}
        yield _series("info", version=version, **worker["settings"]), 1
        yield _series("protected", **labels), worker["protected"]
        yield _series("untested_release", **labels), bool(worker["untested"])

    # All the workers of an engine give its figures.
    first = workers[0]
    if first["cached_blocks"] is not None:
        yield _series("cached_blocks", engine=engine), first["cached_blocks"]
        yield _series("oldest_cached_seconds", engine=engine), first["oldest_cached_seconds"] or 0
    if first["retention_seconds"] is not None:
        yield _series("retention_seconds", engine=engine), first["retention_seconds"]
    paused_for = [pause["seconds"] for pause in first["pauses"]]
    yield _series("pauses", engine=engine), len(paused_for)
    yield _series("oldest_pause_seconds", engine=engine), max(paused_for, default=0)


def _counters(engine: int, workers: list[WorkerStatus]) -> Iterator[tuple[_Series, int]]:
    """A check that is off has no series, because a 0 would say that it has found nothing."""
    for worker in workers:
        for cause, cleared in worker["cleared_by_cause"].items():
            labels = {"engine": engine, "rank": worker["rank"], "cause": cause}
            yield _series("blocks_cleared", **labels), cleared["blocks"]
            yield _series("bytes_cleared", **labels), cleared["bytes"]

    first = workers[0]
    # One worker can stop checking for NaN at any step.
    if all(worker["nan_requests"] for worker in workers):
        for outcome, total in first["nan_requests"].items():
            yield _series("nan_requests", outcome=outcome), total
    if first["verify"] != "off":
        for when, total in first["verified_blocks"].items():
            yield _series("blocks_verified", when=when), total
        for when, total in first["corrupt_blocks"].items():
            yield _series("corrupt_blocks", when=when), total
        yield _series("unverified_loads"), first["unverified_loads"]
    if first["unsalted_requests"] is not None:
        yield _series("unsalted_requests"), first["unsalted_requests"]
