"""One column of the check's table, as it travels between processes and appears in `--json`."""

from typing import Literal, TypedDict

from kvscrub.commands.check.answers import Verdict
from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.settings import OnNan


class Outcome(TypedDict):
    """What one kind of leftovers in the cache did to the requests that came next."""

    stale_bytes: int
    received_bytes: int
    changed_answers: int
    answers: int


class Residue(TypedDict):
    """What the blocks of requests that have ended still hold."""

    nonzero_bytes: int
    used_bytes: int


_PROMISED: dict[str, Verdict] = {OnNan.RECOVER.value: "right", OnNan.ABORT.value: "error"}


class Trial(TypedDict):
    """What happened when the check used one of kvscrub's features."""

    outcome: Literal["passed", "failed", "not measured", "off"]
    detail: str
    """What the check saw, or why it could not try the feature."""


Feature = Literal[
    "forget", "reset", "audit", "free_mode", "retention", "recovery", "hidden_nan", "failed_request"
]


class Findings(TypedDict):
    model: str
    left_in_free_blocks: Residue
    left_in_cached_blocks: Residue
    earlier_traffic: Outcome
    poison: Outcome | None
    """None if the poison crashed the engine."""
    crash_under_poison: str | None
    nan_request: Outcome | None
    """None after a crash, and if the check could not make this model compute a NaN."""
    foreign_prefix: Verdict | None
    """After a hit on blocks that hold another prompt's bytes. None if it was not measured."""
    late_write: Verdict | None
    """After such bytes landed in a running request's block. None if it was not measured."""
    nan_in_prefix: Verdict | None
    """None after a crash, and if no request can hit a prefix that holds NaN."""
    crash_under_nan: str | None
    """From a NaN in a request's own tokens or prefix, which zeroing cannot prevent."""
    crash_after_nan: str | None
    """In a later request, which had no NaN of its own."""
    features: dict[Feature, Trial]
    not_measured: dict[str, str]
    """Why a row measured nothing, by its key here or in `features`. Such a row proves nothing."""
    noise: float
    workers: list[WorkerStatus]


def has_crashed(findings: Findings) -> bool:
    return any(
        [findings["crash_under_poison"], findings["crash_under_nan"], findings["crash_after_nan"]]
    )


def is_exposed(findings: Findings) -> bool:
    return any(outcome["stale_bytes"] for outcome in _outcomes(findings))


def has_changed_answers(findings: Findings) -> bool:
    return any(outcome["changed_answers"] for outcome in _outcomes(findings))


def failed_features(findings: Findings) -> dict[Feature, str]:
    """Return what went wrong in each feature that failed."""
    trials = findings["features"].items()
    return {name: trial["detail"] for name, trial in trials if trial["outcome"] == "failed"}


def breaks_nan_handling(findings: Findings) -> bool:
    """Whether `recover` or `abort` did not do what it promises. Never true with `off`."""
    promised = _PROMISED.get(findings["workers"][0]["on_nan"])
    is_kept = findings["nan_in_prefix"] in (promised, None) and not findings["crash_under_nan"]
    return promised is not None and not is_kept


def breaks_checksums(findings: Findings) -> bool:
    """Whether foreign bytes got past the checks of hits and finishes, where those are on."""
    return findings["workers"][0]["verify"] == "on" and not (
        findings["foreign_prefix"] in ("right", None)
        and findings["late_write"] in ("right", "error", None)
    )


def has_used_foreign_bytes(findings: Findings) -> bool:
    return "wrong" in (findings["foreign_prefix"], findings["late_write"])


def is_clean(findings: Findings) -> bool:
    """Finding no stale byte counts only if kvscrub was enabled and requests received blocks."""
    return (
        all(worker["protected"] for worker in findings["workers"])
        and findings["poison"] is not None
        and not findings["crash_after_nan"]
        and all(outcome["received_bytes"] for outcome in _outcomes(findings))
        and not is_exposed(findings)
        and not has_changed_answers(findings)
        and not failed_features(findings)
        and not breaks_nan_handling(findings)
        and not breaks_checksums(findings)
    )


def untested_releases(findings: Findings) -> list[str]:
    """Return each of the workers' warnings once."""
    return list(
        dict.fromkeys(text for worker in findings["workers"] for text in worker["untested"])
    )


def all_outcomes(findings: Findings) -> list[Outcome | None]:
    """In the table's order, with None for one that was not measured."""
    return [findings["earlier_traffic"], findings["poison"], findings["nan_request"]]


def _outcomes(findings: Findings) -> list[Outcome]:
    return list(filter(None, all_outcomes(findings)))
