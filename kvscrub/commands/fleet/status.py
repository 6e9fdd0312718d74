"""`kvscrub status`: what it asks a server, and how it shows one server or many."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvscrub.commands.client.http import Client, RequestError
from kvscrub.commands.fleet.calls import Answer, Result, explain
from kvscrub.commands.fleet.table import count_of, render_rows, render_table
from kvscrub.commands.fleet.workers import Worker, parse_metrics, parse_status

_ROUTE, _METRICS = "/v1/kvscrub/status", "/metrics"
_NO_ANSWER: Answer = {
    "source": None,
    "routes_not_used_because": None,
    "protected": False,
    "workers": [],
}
_COLUMNS = ("Outcome", "Protected workers", "Source")
_STATES = {True: "protected", False: "NOT protected", None: "protection not reported"}
_FACTS = {
    "version": "kvscrub {}",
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


@dataclass(frozen=True)
class Status:
    needs_protection: bool
    secrets = ()

    async def ask(self, client: Client, seconds: float) -> Answer:
        """Ask the status route, or else the metrics. Each has half of the time."""
        because = None
        try:
            workers = parse_status(await client.json("GET", _ROUTE, seconds=seconds / 2))
        except RequestError as route_error:
            because = explain(route_error, client)
            try:
                metrics = await client.read("GET", _METRICS, seconds=seconds / 2, send_key=False)
                workers = parse_metrics(metrics)
            except RequestError as error:
                both = f"{_ROUTE}: {because}; {_METRICS}: {error}"
                refusal = 503 if 503 in (route_error.http_status, error.http_status) else None
                raise RequestError(because if because == str(error) else both, refusal) from None
        return {
            "source": "metrics" if because else "routes",
            "routes_not_used_because": because,
            "protected": bool(workers) and all(worker["protected"] for worker in workers),
            "workers": workers,
        }

    def is_ok(self, answer: Answer) -> bool:
        return answer["protected"] or not self.needs_protection

    def as_json(self, answer: Answer | None) -> dict[str, Any]:
        return answer or _NO_ANSWER

    def render(self, results: Sequence[Result]) -> str:
        if len(results) == 1:
            return render_rows(_rows_of_one(results[0]))
        answers = [result.answer for result in results if result.answer]
        shared = _shared_settings([worker for answer in answers for worker in answer["workers"]])
        summary = [*_settings_rows(shared), ("Result", _result_of_many(answers, len(results)))]
        return render_table(results, _COLUMNS, _cells, partial(_notes, shared), summary)


def _rows_of_one(result: Result) -> Iterator[tuple[str, str]]:
    yield "Server", result.name
    if (answer := result.answer) is None:
        yield "Result", f"FAILED: {result.error}"
        return
    because = answer["routes_not_used_because"]
    yield "Source", answer["source"] + (f" (the status route: {because})" if because else "")
    shared = _shared_settings(answer["workers"])
    for worker in answer["workers"]:
        facts = [
            form.format(worker[key]) for key, form in _FACTS.items() if worker.get(key) is not None
        ]
        yield "Worker", ", ".join([f"{_name(worker)}: {_STATES[worker['protected']]}", *facts])
        yield from (("", f"  {line}") for line in _worker_lines(worker, shared, in_full=True))
    yield from _settings_rows(shared)
    yield "Result", _result(answer)


def _cells(answer: Answer) -> list[object]:
    workers = answer["workers"]
    return [
        _STATES[answer["protected"]],
        f"{_protected(workers)} of {len(workers)}",
        answer["source"],
    ]


def _notes(shared: dict[str, str], answer: Answer) -> Iterator[str]:
    if not answer["workers"]:
        yield _result(answer)
    # A server's workers mostly say the same.
    yield from dict.fromkeys(
        line for each in answer["workers"] for line in _worker_lines(each, shared, in_full=False)
    )


def _worker_lines(worker: Worker, shared: dict[str, str], in_full: bool) -> Iterator[str]:
    """Without `in_full`, leave out what every sound worker says."""
    yield from (f"limit: {limit}" for limit in worker.get("limits", []))
    yield from (f"untested: {warning}" for warning in worker.get("untested", []))
    if in_full:
        yield from (f"{name}: {detail}" for name, detail in worker.get("details", {}).items())
    for pause in worker.get("pauses", []):
        yield f"paused by {pause['holder']} for {round(pause['seconds'], 1)} s"
    for key, label in _COUNTS.items():
        counts = [f"{count} {kind}" for kind, count in worker.get(key, {}).items() if count]
        if counts and (in_full or key != "verified_blocks"):
            yield f"{label}: {', '.join(counts)}"
    if loads := worker.get("unverified_loads"):
        yield f"loads that could not be verified: {loads}"
    settings = worker.get("settings", {})
    if own := [f"{name}={value}" for name, value in settings.items() if name not in shared]:
        yield f"settings that differ: {', '.join(own)}"


def _shared_settings(workers: list[Worker]) -> dict[str, str]:
    """The settings that have one value in all workers that report any."""
    first, *others = [worker["settings"] for worker in workers if worker.get("settings")] or [{}]
    return {
        name: value
        for name, value in first.items()
        if all(other.get(name) == value for other in others)
    }


def _settings_rows(settings: dict[str, str]) -> Iterator[tuple[str, str]]:
    for number, (name, value) in enumerate(settings.items()):
        yield "" if number else "Settings", f"{name}={value}"


def _name(worker: Worker) -> str:
    engine = f"engine {worker['engine']}, " if "engine" in worker else ""
    return f"{engine}rank {worker['rank']}"


def _protected(workers: list[Worker]) -> int:
    return sum(worker["protected"] is True for worker in workers)


def _all_protected(workers: list[Worker]) -> str:
    is_untested = any(worker.get("untested") for worker in workers)
    return f"every worker is protected{', on an UNTESTED release' if is_untested else ''}"


def _result(answer: Answer) -> str:
    workers = answer["workers"]
    if answer["protected"]:
        return _all_protected(workers)
    if workers:
        count = _protected(workers)
        return f"NOT protected: only {count} of {len(workers)} workers report protection"
    if answer["source"] == "routes":
        return "NOT protected: the server lists no workers"
    return "NOT protected: the metrics show no sign of kvscrub"


def _result_of_many(answers: list[Answer], servers: int) -> str:
    count = sum(answer["protected"] for answer in answers)
    if count < servers:
        return f"NOT protected: only {count} of {count_of(servers, 'server')} report protection"
    workers = [worker for answer in answers for worker in answer["workers"]]
    return f"on all {servers:,} servers, {_all_protected(workers)}"
