"""What a run has shown, as the document that `--json` prints."""

from collections.abc import Iterator
from typing import Any

from kvscrub.commands.live_check.answers import Answer
from kvscrub.commands.live_check.experiment import (
    AFTER_EVICTION,
    AT_THE_END,
    Experiment,
    are_faults,
)
from kvscrub.commands.live_check.hits import Evidence, Pair, has_hit
from kvscrub.commands.live_check.server import Reply, body_of
from kvscrub.commands.live_check.trials import Comparison, Steps

Document = dict[str, Any]

_FAILURES = {"nan": "had log-probabilities that are not numbers", "error": "ended with an error"}


def judge(experiment: Experiment, error: str | None) -> Document:
    """`error` is why the run stopped early. What it had found by then still counts."""
    by_kind: dict[str, list[Comparison]] = {}
    last = AT_THE_END, AFTER_EVICTION
    for comparison in sorted(experiment.comparisons, key=lambda one: one.kind in last):
        by_kind.setdefault(comparison.kind, []).append(comparison)
    evidence = experiment.hits.evidence([one.warm for one in experiment.comparisons])
    leaks = experiment.hits.leaks(experiment.cold_pairs)
    wrong = are_faults(experiment.comparisons, experiment.tolerance)
    findings = [
        *([_wrong_answers(experiment)] if wrong else []),
        *_shared_salts(experiment, leaks),
        *_failures(experiment),
    ]
    doubts = [] if error else list(_doubts_about_hits(experiment, evidence, bool(leaks)))
    hits = "wrong" if wrong else "unknown" if error or doubts else "right"
    salts = "shared" if leaks else "apart" if experiment.hits.keeps_salts_apart() else "unknown"
    if salts == "unknown" and evidence and not error:
        doubts.append(
            "Too few of the probes hit their own blocks to show that other salts miss them. Behind "
            "a router, give --replicas."
        )
    if findings or error:
        verdict = "faulty" if findings else "stopped"
    else:
        verdict = "inconclusive" if doubts else "clean"
    return {
        "verdict": verdict,
        "hits": hits,
        "salts": salts,
        "evidence": evidence,
        "block_size": experiment.block_size,
        "noise": experiment.noise,
        "tolerance": experiment.tolerance,
        "wrong_prefix": experiment.signal,
        "trials": [_row(experiment, among, evidence) for among in by_kind.values()],
        "findings": findings,
        "notes": [*doubts, *_remarks(experiment, by_kind, evidence)],
        "error": error,
    }


def _row(
    experiment: Experiment, comparisons: list[Comparison], evidence: Evidence | None
) -> Document:
    num_hits = sum(has_hit(one.warm) for one in comparisons)
    return {
        "kind": comparisons[0].kind,
        "compared": len(comparisons),
        "hits": num_hits if evidence == "cached_tokens" else None,
        "different": sum(map(experiment.differs, comparisons)),
        "largest_difference": max(one.distance for one in comparisons),
    }


def _doubts_about_hits(
    experiment: Experiment, evidence: Evidence | None, salts_leak: bool
) -> Iterator[str]:
    """The reasons why equal answers would not show that hits are right."""
    if evidence is None:
        if experiment.hits.counts_transfers:
            counts = "The server reports even new prompts as cached, as some decode servers do"
        else:
            counts = "No reply reported cached tokens, which needs --enable-prompt-tokens-details"
        yield (
            f"No hit was seen. {counts}, and a repeated prompt was not clearly faster. Prefix "
            "caching may be off, a router may spread the requests (give --replicas), or a block "
            "may be longer than the prompts (raise --max-prompt-tokens)."
        )
    elif evidence == "cached_tokens" and not any(has_hit(c.warm) for c in experiment.comparisons):
        yield "None of the compared answers had a hit. Raise --max-prompt-tokens or --replicas."
    if salts_leak:
        yield "Salts do not keep a request cold here, so wrong hits could pass for noise."
    if experiment.tolerance is None or experiment.signal is None:
        yield "Too few requests were answered to measure the noise."
    elif experiment.signal <= experiment.tolerance:
        yield (
            "A wrong prefix would not stand out from the noise between cold runs. If the noise is "
            "large, replicas may have different weights, or a transfer from prefill to decode may "
            "be wrong. Check each server directly."
        )


def _remarks(
    experiment: Experiment, by_kind: dict[str, list[Comparison]], evidence: Evidence | None
) -> Iterator[str]:
    if evidence == "timing":
        yield (
            "Only the time of long prompts showed hits, so it is not known which answers had one. "
            f"The lengths assume blocks of {experiment.block_size} tokens (--block-size)."
        )
    evicted = by_kind.get(AFTER_EVICTION, [])
    if evicted and not (evidence == "cached_tokens" and any(has_hit(c.warm) for c in evicted)):
        yield "No hit was seen after the eviction traffic, so nothing is shown of an offload tier."
    count = sum(map(experiment.differs, experiment.comparisons))
    if count and not are_faults(experiment.comparisons, experiment.tolerance):
        yield (
            f"{count} of the answers were past the tolerance, which is too few to tell a fault "
            "from rounding. More --rounds may settle that."
        )


def _wrong_answers(experiment: Experiment) -> Document:
    comparisons = experiment.comparisons
    worst = max(comparisons, key=lambda one: one.distance)
    summary = (
        f"{sum(map(experiment.differs, comparisons))} of {len(comparisons)} warm answers differ "
        f"from the cold ones, by up to {worst.distance:.2f} ({worst.kind}, "
        f"{len(worst.warm.request.prompt)} tokens)."
    )
    return _finding(experiment, "wrong_answer", summary, worst.steps, worst.cold, worst.warm)


def _shared_salts(experiment: Experiment, leaks: list[Pair]) -> Iterator[Document]:
    if leaks:
        first, second = leaks[0]
        is_counted = has_hit(second) and not experiment.hits.counts_transfers
        sign = "reported cached tokens" if is_counted else "were answered sooner"
        summary = (
            f"One salt hits another's blocks: {len(leaks)} requests with a new salt {sign}. A "
            "router may drop cache_salt, or a connector may leave it out of its key."
        )
        yield _finding(experiment, "shared_salts", summary, [[first], [second]], second)


def _failures(experiment: Experiment) -> Iterator[Document]:
    for failure, text in _FAILURES.items():
        failed = [
            (trial.steps[: number + 1], reply)
            for trial in experiment.trials
            for number, step in enumerate(trial.steps)
            for reply in step
            if reply.failure == failure
        ]
        if failed:
            summary = f"{len(failed)} of the requests {text}. The server's log may say why."
            yield _finding(experiment, failure, summary, *failed[0])


def _finding(
    experiment: Experiment, kind: str, summary: str, steps: Steps, *shown: Reply
) -> Document:
    def describe(reply: Reply) -> Document:
        return {
            "body": body_of(reply.request, experiment.plan.model),
            "abort": reply.request.abort,
            "shows_it": any(reply is one for one in shown),
            "answer": _as_json(reply.answer),
            "cached_tokens": reply.cached_tokens,
            "seconds": round(reply.seconds, 4),
        }

    return {"kind": kind, "summary": summary, "steps": [list(map(describe, s)) for s in steps]}


def _as_json(answer: Answer) -> list[Document]:
    return [{"token": one.token, "top_logprobs": one.likeliest} for one in answer]
