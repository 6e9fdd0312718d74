"""The workers' protection and counters, on vLLM's `/metrics`."""

import functools
from collections import Counter as Totals
from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client import Counter, Gauge

from kvscrub.plugin.messages.status import WorkerStatus


class _Metrics(NamedTuple):
    protected: Gauge
    untested: Gauge
    blocks: Counter
    bytes: Counter
    nan_requests: Counter
    verified_blocks: Counter
    corrupt_blocks: Counter


@functools.cache
def _register_metrics() -> _Metrics:
    of_worker, of_clear = ["engine", "rank"], ["engine", "rank", "cause"]
    return _Metrics(
        Gauge(
            "kvscrub_protected",
            "1 if every block is zero when a request receives it, and otherwise 0.",
            of_worker,
            multiprocess_mode="livemin",
        ),
        Gauge(
            "kvscrub_untested_release",
            "1 if kvscrub is not tested with this release of vLLM or of the vendor's port.",
            of_worker,
            multiprocess_mode="livemax",
        ),
        Counter("kvscrub_blocks_cleared", "Cache blocks that kvscrub has cleared.", of_clear),
        Counter("kvscrub_bytes_cleared", "Cache bytes that kvscrub has cleared.", of_clear),
        Counter("kvscrub_nan_requests", "Requests that met a NaN, by outcome.", ["outcome"]),
        Counter("kvscrub_blocks_verified", "Comparisons of a block with its checksum.", ["when"]),
        Counter("kvscrub_corrupt_blocks", "Blocks that did not match their checksums.", ["when"]),
    )


@functools.cache
def _register_unverified_loads() -> Counter:
    """A counter with no label shows as 0 once it exists, so this waits until checksums are on."""
    return Counter(
        "kvscrub_unverified_loads", "KV connector loads that had no checksum to be compared with."
    )


class Exporter:
    def __init__(self) -> None:
        self._metrics = _register_metrics()
        self._totals: Totals[object] = Totals()
        self._known_workers: set[tuple[int, int]] = set()
        self._has_nan_series = False

    def export(self, by_engine: Mapping[int, list[WorkerStatus]]) -> None:
        metrics = self._metrics
        if any(engine not in by_engine for engine, _ in self._known_workers):
            self._forget_workers()
        self._export_nan_requests(by_engine)
        self._export_checksums(by_engine)
        for engine, workers in by_engine.items():
            for worker in workers:
                labels = engine, worker["rank"]
                self._known_workers.add(labels)
                metrics.protected.labels(*labels).set(worker["protected"])
                metrics.untested.labels(*labels).set(bool(worker["untested"]))
                for cause, cleared in worker["cleared_by_cause"].items():
                    self._advance(metrics.blocks.labels(*labels, cause), engine, cleared["blocks"])
                    self._advance(metrics.bytes.labels(*labels, cause), engine, cleared["bytes"])

    def export_unprotected(self) -> None:
        """For when the engines give no status."""
        for labels in self._known_workers:
            self._metrics.protected.labels(*labels).set(0)

    def _export_nan_requests(self, by_engine: Mapping[int, list[WorkerStatus]]) -> None:
        """A worker that does not check for NaN has no counts. One can stop checking at any step."""
        counts = {
            engine: workers[0]["nan_requests"]
            for engine, workers in by_engine.items()
            if all(worker["nan_requests"] for worker in workers)
        }
        if self._has_nan_series and not counts:
            self._metrics.nan_requests.clear()
        self._has_nan_series = bool(counts)
        for engine, by_outcome in counts.items():
            for outcome, total in by_outcome.items():
                self._advance(self._metrics.nan_requests.labels(outcome), engine, total)

    def _export_checksums(self, by_engine: Mapping[int, list[WorkerStatus]]) -> None:
        """All the workers of an engine give its counts."""
        metrics = self._metrics
        for engine, (worker, *_) in by_engine.items():
            if worker["verify"] == "off":
                continue
            for when, total in worker["verified_blocks"].items():
                self._advance(metrics.verified_blocks.labels(when), engine, total)
            for when, total in worker["corrupt_blocks"].items():
                self._advance(metrics.corrupt_blocks.labels(when), engine, total)
            self._advance(_register_unverified_loads(), engine, worker["unverified_loads"])

    def _forget_workers(self) -> None:
        """Drop the series of an engine that was scaled away. The next export restores the rest."""
        metrics = self._metrics
        for metric in (metrics.protected, metrics.untested, metrics.blocks, metrics.bytes):
            metric.clear()
        self._known_workers.clear()

    def _advance(self, counter: Counter, engine: int, total: int) -> None:
        """Add what the engine has counted since its last total."""
        before, self._totals[counter, engine] = self._totals[counter, engine], total
        # An engine that was scaled away and back counts from zero again.
        counter.inc(total - before if total >= before else total)
