"""What `kvscrub status` prints."""

from collections.abc import Iterator
from typing import Literal, TypedDict

from kvscrub.commands.server_status.answers import Worker
from kvscrub.commands.tables import labelled

_STATES = {True: "protected", False: "NOT protected", None: "protection not reported"}
_FACTS = {
    "mode": "mode {}",
    "backend": "back end {}",
    "verify": "verify {}",
    "blocks_cleared": "{:,} blocks cleared",
    "bytes_cleared": "{:,} bytes cleared",
    "cached_blocks": "{:,} blocks cached",
    "oldest_cached_seconds": "the oldest unused for {:,.0f} s",
    "retention_seconds": "retention {:,g} s",
}
_COUNTS = {
    "nan_requests": "requests that met a NaN",
    "verified_blocks": "blocks verified",
    "corrupt_blocks": "CORRUPT blocks found",
}


class Report(TypedDict):
    url: str
    source: Literal["routes", "metrics"]
    routes_not_used_because: str | None
    protected: bool
    workers: list[Worker]


def render(report: Report) -> str:
    because = report["routes_not_used_because"]
    rows = [
        ("Server", report["url"]),
        ("Source", report["source"] + (f" (the status route: {because})" if because else "")),
        *(row for worker in report["workers"] for row in _worker_rows(worker)),
        ("Result", _result(report)),
    ]
    # Escaped, so that the server's text can neither control the terminal nor add a line.
    return labelled((label, text.encode("unicode_escape").decode()) for label, text in rows)


def _worker_rows(worker: Worker) -> Iterator[tuple[str, str]]:
    engine = f"engine {worker['engine']}, " if "engine" in worker else ""
    facts = [
        form.format(worker[key]) for key, form in _FACTS.items() if worker.get(key) is not None
    ]
    yield (
        "Worker",
        ", ".join([f"{engine}rank {worker['rank']}: {_STATES[worker['protected']]}", *facts]),
    )
    for limit in worker.get("limits", []):
        yield "", f"  limit: {limit}"
    for warning in worker.get("untested", []):
        yield "", f"  untested: {warning}"
    for name, detail in worker.get("details", {}).items():
        yield "", f"  {name}: {detail}"
    for pause in worker.get("pauses", []):
        yield "", f"  paused by {pause['holder']} for {round(pause['seconds'], 1)} s"
    for key, label in _COUNTS.items():
        if counts := [f"{count} {kind}" for kind, count in worker.get(key, {}).items() if count]:
            yield "", f"  {label}: {', '.join(counts)}"
    if loads := worker.get("unverified_loads"):
        yield "", f"  loads that could not be verified: {loads}"


def _result(report: Report) -> str:
    if report["protected"]:
        is_untested = any(worker.get("untested") for worker in report["workers"])
        return f"every worker is protected{', on an UNTESTED release' if is_untested else ''}"
    if workers := report["workers"]:
        count = sum(worker["protected"] is True for worker in workers)
        return f"NOT protected: only {count} of {len(workers)} workers report protection"
    if report["source"] == "routes":
        return "NOT protected: the server lists no workers"
    return "NOT protected: the metrics show no sign of kvscrub"
