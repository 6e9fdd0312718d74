"""The workers that a server's status route or its metrics describe."""

from types import UnionType
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from kvscrub.commands.client.http import RequestError

Worker = dict[str, Any]
"""Has `rank` and `protected`. Other keys depend on the source and on the server's version."""

_PROTECTED, _UNTESTED = "kvscrub_protected", "kvscrub_untested_release"
_INFO = "kvscrub_info"
_UNTESTED_WARNING = "kvscrub is not tested with this release of vLLM, or of the vendor's port."
_OFF_WITHOUT = {
    "nan_recovery": "kvscrub_nan_requests_total",
    "checksums": "kvscrub_blocks_verified_total",
}
"""For each of these details, the metric that is absent while its feature is off."""
_OFF = "off; the server's log or its status route says why"
_COUNTERS = {f"kvscrub_{key}_total": key for key in ("blocks_cleared", "bytes_cleared")}
_TYPES: dict[str, type | UnionType] = {
    "rank": int,
    "protected": bool,
    "blocks_cleared": int,
    "bytes_cleared": int,
    "cached_blocks": int | None,
    "oldest_cached_seconds": float | None,
    "retention_seconds": float | None,
    "details": dict,
    "settings": dict,
    "limits": list,
    "nan_requests": dict,
    "verified_blocks": dict,
    "corrupt_blocks": dict,
    "unverified_loads": int,
    "pauses": list,
    "untested": list,
}


def parse_status(answer: object) -> list[Worker]:
    match answer:
        case {"workers": list(workers)} if all(map(_is_worker, workers)):
            return workers
    raise RequestError("the answer is not kvscrub's status")


def _is_worker(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() >= {"rank", "protected"}
        and all(isinstance(value[key], kind) for key, kind in _TYPES.items() if key in value)
        and all(map(_is_pause, value.get("pauses", [])))
    )


def _is_pause(value: object) -> bool:
    match value:
        case {"holder": str(), "seconds": int() | float()}:
            return True
    return False


def parse_metrics(body: bytes) -> list[Worker]:
    """`protected` is None for a worker that has counters but no gauge."""
    try:
        return _workers_in(body.decode())
    except (ValueError, LookupError, OverflowError):
        raise RequestError("the answer is not vLLM's metrics") from None


def _workers_in(metrics: str) -> list[Worker]:
    # The parser is slow on vLLM's many histograms. The first line shows whether this is metrics.
    first, *rest = metrics.strip().split("\n")
    text = "\n".join([first, *(line for line in rest if line.startswith("kvscrub_"))])
    workers: dict[tuple[int, int], Worker] = {}
    infos: list[dict[str, str]] = []
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            if name == _INFO and value == 1:
                infos.append(labels)
            if name not in (_PROTECTED, _UNTESTED, *_COUNTERS):
                continue
            engine, rank = int(labels["engine"]), int(labels["rank"])
            worker = workers.setdefault(
                (engine, rank), {"engine": engine, "rank": rank, "protected": None}
            )
            if name == _PROTECTED:
                # Several API servers can each report the same worker.
                worker["protected"] = value == 1 and worker["protected"] is not False
            elif name == _UNTESTED:
                worker["untested"] = [_UNTESTED_WARNING] if value else worker.get("untested", [])
            else:
                worker[_COUNTERS[name]] = worker.get(_COUNTERS[name], 0) + int(value)
    if infos:
        for worker in workers.values():
            worker.update(_version_and_settings(infos))
    for detail, metric in _OFF_WITHOUT.items():
        if not any(line.startswith(metric) for line in rest):
            for worker in workers.values():
                worker.setdefault("details", {})[detail] = _OFF
    return [workers[key] for key in sorted(workers)]


def _version_and_settings(infos: list[dict[str, str]]) -> Worker:
    """Workers whose settings differ give a series each, but no series says whose it is."""
    settings = {
        name: " or ".join(sorted({info[name] for info in infos if name in info}))
        for labels in infos
        for name in labels
    }
    return {"version": settings.pop("version", None), "settings": settings}
