"""The load and the result, as text."""

from kvscrub.commands.live_check.result import Document
from kvscrub.commands.tables import align, labelled

_HITS = {
    "right": "right: warm answers agree with cold ones",
    "wrong": "WRONG: warm answers differ from cold ones",
    "unknown": "not shown to be right or wrong",
}
_SALTS = {
    "apart": "kept apart: no salt hit another's blocks",
    "shared": "SHARED: one salt hits another's blocks",
    "unknown": "not shown to be kept apart or shared",
}
_VERDICTS = {
    "clean": "clean",
    "faulty": "FAULTY",
    "stopped": "the server failed or refused, so the check showed nothing",
    "inconclusive": "inconclusive: no fault was found, but the check could have missed one",
}


def describe_load(plan: Document) -> str:
    load = plan["load"]
    return (
        f"Checking {plan['model']!a} at {plan['url']}, with --seed {plan['seed']}.\n"
        f"The load is about {load['usual_requests']:,} requests and at most "
        f"{load['most_requests']:,}, up to {load['concurrency']} at a time. Each has at most "
        f"{load['most_prompt_tokens']:,} tokens of prompt and {load['most_answer_tokens']} of "
        "answer."
    )


def describe_result(result: Document) -> str:
    parts = []
    if result["trials"]:
        rows = [["", "compared", "hits", "different", "largest difference"]]
        for row in result["trials"]:
            counts = row["compared"], "?" if row["hits"] is None else row["hits"], row["different"]
            rows.append([row["kind"], *map(str, counts), f"{row['largest_difference']:.3f}"])
        parts.append("\n".join(align(rows)))
    if result["wrong_prefix"] is not None and result["noise"] is not None:
        parts.append(
            f"Log-probabilities differ by {result['noise']:.3f} between cold runs, and by "
            f"{result['wrong_prefix']:.3f} with a wrong prefix. The tolerance is "
            f"{result['tolerance']:.3f}."
        )
    lines = [("Finding", finding["summary"]) for finding in result["findings"]]
    lines += [("Note", note) for note in result["notes"]]
    if result["error"]:
        lines.append(("Stopped", result["error"]))
    lines += [("Hits", _HITS[result["hits"]]), ("Salts", _SALTS[result["salts"]])]
    if result["verdict"] == "inconclusive" and result["evidence"] is None:
        lines.append(("Verdict", "inconclusive: no hit was seen, so the check showed nothing"))
    else:
        lines.append(("Verdict", _VERDICTS[result["verdict"]]))
    return "\n\n".join([*parts, labelled(lines)])
