"""`kvscrub check`: the same experiment on an engine without the plugin and on one with it."""

import json
import time
from pathlib import Path

from kvscrub.commands.check.findings import is_clean, untested_releases
from kvscrub.commands.check.program import Result
from kvscrub.commands.check.report import render
from kvscrub.commands.installation import version_of
from kvscrub.commands.launcher import SIDES, launching_engines
from kvscrub.commands.supervisor import run_side_by_side
from kvscrub.integration.selection import integration_for


def run_check(arguments: list[str], as_json: bool) -> int:
    """Print the table. Returns 0 if the kvscrub column is clean, and 1 if it is not."""
    started_at = time.monotonic()
    with launching_engines("check", arguments) as launcher:
        engines = [
            launcher.describe_engine(side, "kvscrub.commands.check.program") for side in SIDES
        ]
        results: dict[str, Result] = {}
        # An engine may take all of an accelerator's memory, so there they take turns.
        for batch in [engines] if launcher.is_interpreted else [[each] for each in engines]:
            results |= run_side_by_side(batch, started_at)

    findings = {side: results[side]["findings"] for side in SIDES}
    ignored_flags = results["kvscrub"]["ignored_flags"]
    clean = is_clean(findings["kvscrub"])
    model, device_type = findings["kvscrub"]["model"], launcher.device.type
    if as_json:
        context = {
            "vllm": version_of("vllm"),
            "untested": untested_releases(findings["kvscrub"]),
            "device": device_type,
            "ignored_flags": ignored_flags,
        }
        print(json.dumps({"clean": clean, **context, **findings}, indent=2))
    else:
        tiny_model = f"A tiny {integration_for(device_type).tiny_hybrid().recurrent_layer} hybrid"
        name = tiny_model if Path(model).is_relative_to(launcher.scratch) else model
        subject = f"{name} with vLLM {version_of('vllm')} on {launcher.place}"
        print(render(subject, findings["stock"], findings["kvscrub"], ignored_flags))
    return 0 if clean else 1
