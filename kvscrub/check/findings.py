"""One column of the check's table, as it travels between processes and appears in `--json`."""

from typing import TypedDict

from kvscrub.plugin.status import WorkerStatus


class Outcome(TypedDict):
    """What one kind of leftovers in the cache did to the requests that came next."""

    stale_bytes: int
    received_bytes: int
    changed_answers: int
    answers: int


class Findings(TypedDict):
    model: str
    earlier_traffic: Outcome
    poison: Outcome | None
    """None if the poison brought the engine down."""
    crash_under_poison: str | None
    noise: float
    workers: list[WorkerStatus]


def is_exposed(findings: Findings) -> bool:
    return any(outcome["stale_bytes"] for outcome in _outcomes(findings))


def has_changed_answers(findings: Findings) -> bool:
    return any(outcome["changed_answers"] for outcome in _outcomes(findings))


def is_clean(findings: Findings) -> bool:
    """Seeing no stale byte counts only if blocks were seen at all, and kvscrub was in force."""
    return (
        all(worker["protected"] for worker in findings["workers"])
        and findings["poison"] is not None
        and all(outcome["received_bytes"] for outcome in _outcomes(findings))
        and not is_exposed(findings)
        and not has_changed_answers(findings)
    )


def _outcomes(findings: Findings) -> list[Outcome]:
    return list(filter(None, [findings["earlier_traffic"], findings["poison"]]))
