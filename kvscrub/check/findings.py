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
    earlier_traffic: Outcome
    poison: Outcome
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
        and all(outcome["received_bytes"] for outcome in _outcomes(findings))
        and not is_exposed(findings)
        and not has_changed_answers(findings)
    )


def _outcomes(findings: Findings) -> tuple[Outcome, Outcome]:
    return findings["earlier_traffic"], findings["poison"]
