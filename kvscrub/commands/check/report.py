"""The check's table, and what it means."""

import textwrap
from collections.abc import Iterator, Sequence

from kvscrub.commands.check.findings import (
    Feature,
    Findings,
    Outcome,
    Residue,
    all_outcomes,
    breaks_checksums,
    breaks_nan_handling,
    failed_features,
    has_changed_answers,
    has_crashed,
    has_used_foreign_bytes,
    is_clean,
    is_exposed,
    untested_releases,
)
from kvscrub.commands.check.options import OBJECT_STORE_FLAG, has_dropped_connector
from kvscrub.commands.tables import align

_NOT_MEASURED = "not measured"
_FEATURE_LABELS: dict[Feature, str] = {
    "forget": "a forget leaves the tenant no byte and no hit",
    "reset": "a reset leaves no byte and no hit",
    "audit": "the audit finds planted data and NaN",
    "free_mode": "KVSCRUB_MODE=free zeroes freed blocks",
    "retention": "KVSCRUB_RETENTION erases expired blocks",
    "recovery": "NaN recovery leaves later answers clean",
    "hidden_nan": "also after a NaN that attention hides",
    "failed_request": "a request that ends on a NaN harms no other",
}
_ROW_NAMES = {
    "earlier_traffic": "exposure after earlier traffic",
    "poison": "the poisoned cache",
    "nan_request": "the request that turned to NaN",
    "foreign_prefix": "the cached prefix with another prompt's bytes",
    "late_write": "the late write",
    "nan_in_prefix": "the cached prefix that holds NaN",
    "left_in_free_blocks": "the bytes in free blocks",
    "left_in_cached_blocks": "the bytes in cached blocks",
    "forget": "forget",
    "reset": "reset",
    "audit": "the audit",
    "free_mode": "free mode",
    "retention": "retention",
    "recovery": "recovery from a NaN",
    "hidden_nan": "recovery from a hidden NaN",
    "failed_request": "a failing request's batch",
}
"""What the text below the table calls each row."""


def render(
    subject: str, stock: Findings, kvscrub: Findings, ignored_flags: Sequence[str] = ()
) -> str:
    labels = [
        "Exposure: stale bytes in the blocks that requests received",
        "  left by earlier requests",
        "  left by poisoning the unused blocks",
        "  left by a request that turned to NaN",
        "Changed answers to one-token and short prompts",
        "  after earlier traffic",
        "  with the unused blocks poisoned",
        "  after a request that turned to NaN",
        "Answer from a block with another prompt's bytes",
        "  in a cached prefix",
        "  written late, while the request runs",
        "Answer from a cached prefix that holds NaN",
        "  which NaN recovery repairs",
        "Non-zero bytes that remain after a request ends",
        "  in free blocks, which KVSCRUB_MODE=free clears",
        "  in blocks that the prefix cache keeps",
        "Features, each tried on the engine",
        *(f"  {label}" for label in _FEATURE_LABELS.values()),
        "Run-to-run noise in the answers, discounted",
    ]
    columns = [["", *labels], ["stock", *_cells(stock)], ["kvscrub", *_cells(kvscrub)]]
    table = align(list(zip(*columns, strict=True)))
    paragraphs = [
        *(f"Untested: {warning}" for warning in untested_releases(kvscrub)),
        *_about_ignored(ignored_flags),
        *_about_not_measured(stock, kvscrub),
        *_about_nan_recovery(kvscrub),
        *_about_checksums(kvscrub),
        f"Stock: {_damage(stock)}{_about_foreign_bytes(stock)}.",
        f"kvscrub: {_verdict(kvscrub)}.",
    ]
    filled = (textwrap.fill(text, 100, break_on_hyphens=False) for text in paragraphs)
    return "\n".join([subject, "", *table, "", *filled])


def _about_ignored(flags: Sequence[str]) -> Iterator[str]:
    if flags:
        yield f"Ignored: {', '.join(flags)}."
    if has_dropped_connector(flags):
        yield (
            "The engines ran without the KV connector, so that nothing reached its store. "
            "`kvscrub status` shows whether your server is protected with it."
        )
    if OBJECT_STORE_FLAG in flags:
        yield "The engines kept their auxiliary outputs in memory, and not in your object store."


def _about_not_measured(stock: Findings, kvscrub: Findings) -> Iterator[str]:
    """Give each reason once, with the rows that it explains."""
    rows_by_reason: dict[str, dict[str, None]] = {}
    for findings in (kvscrub, stock):
        for key, reason in findings["not_measured"].items():
            rows_by_reason.setdefault(reason, {})[_ROW_NAMES[key]] = None
    for reason, rows in rows_by_reason.items():
        yield f"Not measured, because {reason}: {', '.join(rows)}."


def _about_nan_recovery(findings: Findings) -> Iterator[str]:
    if off_because := findings["workers"][0]["details"].get("nan_recovery"):
        yield f"NaN recovery is {off_because}."


def _about_checksums(findings: Findings) -> Iterator[str]:
    worker = findings["workers"][0]
    if worker["verify"] == "background":
        yield (
            "Checksums are compared only in the background here, so a request can use a corrupt "
            "block before it is found. KVSCRUB_VERIFY=on also compares them at hits and finishes."
        )
    elif worker["verify"] == "off" and (off_because := worker["details"].get("checksums")):
        yield f"Checksums are {off_because}."


def _about_foreign_bytes(findings: Findings) -> str:
    is_wrong = has_used_foreign_bytes(findings)
    return ". Another prompt's bytes gave a wrong answer, with no error" if is_wrong else ""


def _cells(findings: Findings) -> list[str]:
    outcomes = all_outcomes(findings)
    missing = "engine crashed" if has_crashed(findings) else _NOT_MEASURED
    noise = f"{findings['noise']:.1e}" if findings["noise"] else "none"
    residues = findings["left_in_free_blocks"], findings["left_in_cached_blocks"]
    trials = (findings["features"][name]["outcome"] for name in _FEATURE_LABELS)
    return [
        *("", *map(_bytes_cell, outcomes)),
        *("", *(_answers_cell(outcome) if outcome else missing for outcome in outcomes)),
        *("", findings["foreign_prefix"] or _NOT_MEASURED, findings["late_write"] or _NOT_MEASURED),
        *("", findings["nan_in_prefix"] or missing),
        *("", *map(_residue_cell, residues)),
        *("", *(outcome.upper() if outcome == "failed" else outcome for outcome in trials)),
        noise,
    ]


def _residue_cell(residue: Residue) -> str:
    return _share(residue["nonzero_bytes"], residue["used_bytes"])


def _bytes_cell(outcome: Outcome | None) -> str:
    return _share(outcome["stale_bytes"], outcome["received_bytes"]) if outcome else _NOT_MEASURED


def _answers_cell(outcome: Outcome) -> str:
    return _share(outcome["changed_answers"], outcome["answers"])


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" if whole else _NOT_MEASURED


def _damage(findings: Findings) -> str:
    damage = {
        (True, True): "requests received stale bytes, and answers changed",
        (True, False): "requests received stale bytes, though none of these answers changed",
        (False, True): "requests' own blocks were zero, yet answers changed",
        (False, False): "no request received a stale byte, and no answer changed",
    }[is_exposed(findings), has_changed_answers(findings)]
    if crash := findings["crash_under_poison"]:
        return f"{damage}. Then the poison brought the engine down ({crash})"
    if crash := findings["crash_after_nan"]:
        return f"{damage}. Then a request that followed a NaN brought the engine down ({crash})"
    return damage + _about_nan_crash(findings)


def _about_nan_crash(findings: Findings) -> str:
    crash = findings["crash_under_nan"]
    return f". Then a request's own NaN brought the engine down ({crash})" if crash else ""


def _verdict(findings: Findings) -> str:
    worker = findings["workers"][0]
    if is_clean(findings):
        scope = " in the rows that were measured" if findings["not_measured"] else ""
        unchecked = _about_nan_crash(findings) + _about_foreign_bytes(findings)
        return f"clean{scope}, with the {worker['backend']} back end{unchecked}"
    if worker["limits"]:
        return f"NOT CLEAN. It does not protect this engine, because {'; '.join(worker['limits'])}"
    if not worker["protected"]:
        return "NOT CLEAN. vLLM did not load the plugin"
    causes = list(_causes(findings)) or [
        "no request was seen to receive a block, so nothing is proved"
    ]
    return ". ".join(["NOT CLEAN", *(cause[0].upper() + cause[1:] for cause in causes)])


def _causes(findings: Findings) -> Iterator[str]:
    is_crashed_by_others = findings["crash_under_poison"] or findings["crash_after_nan"]
    if is_exposed(findings) or has_changed_answers(findings) or is_crashed_by_others:
        yield _damage(findings)
    if breaks_nan_handling(findings):
        setting = f"KVSCRUB_ON_NAN={findings['workers'][0]['on_nan']}"
        yield f"{setting} did not handle a NaN{_about_nan_crash(findings)}"
    if breaks_checksums(findings):
        yield "checksums did not handle a block with another prompt's bytes"
    for name, failure in failed_features(findings).items():
        yield f"the trial of {_ROW_NAMES[name]} failed: {failure}"
