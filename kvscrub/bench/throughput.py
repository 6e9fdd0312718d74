"""`kvscrub bench --end-to-end`: a real engine's tokens per second, without and with the plugin."""

import json
import time
from pathlib import Path

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.bench.program import Run
from kvscrub.bench.report import Throughput, render_throughputs
from kvscrub.bench.timing import figure_of
from kvscrub.harness.launcher import SIDES, EngineLauncher, launching_engines
from kvscrub.harness.supervisor import run_side_by_side
from kvscrub.installation import describe_machine
from kvscrub.integration.selection import integration_for

_ROUNDS = 2


def run_throughput(arguments: list[str], rounds: int | None, as_json: bool) -> int:
    started_at = time.monotonic()
    results = []
    with launching_engines("bench", arguments) as launcher:
        for kind in _kinds_of_model(launcher):
            runs = _alternate(launcher, kind, rounds or _ROUNDS, started_at)
            model = runs["stock"][0]["model"]
            is_random = Path(model).is_relative_to(launcher.scratch)
            results.append(_summarize(f"{kind}, random weights" if is_random else model, runs))
            # The flags named a model, so there is no other kind to run.
            if not is_random:
                break

    machine, mode = describe_machine(), launcher.settings.mode.value
    if as_json:
        context = {**machine, "mode": mode, "interpreted": launcher.is_interpreted}
        print(json.dumps({**context, "models": results}, indent=2))
    else:
        print(render_throughputs(machine, mode, launcher.is_interpreted, results))
    return 0


def _kinds_of_model(launcher: EngineLauncher) -> list[str]:
    has_mamba2 = integration_for(launcher.device.type).tiny_hybrid().recurrent_layer == "Mamba2"
    return ["dense", "hybrid"] if has_mamba2 else ["dense"]


def _alternate(
    launcher: EngineLauncher, kind: str, rounds: int, started_at: float
) -> dict[str, list[Run]]:
    """Start a new engine for every run, alone on the device. The sides take turns to go first."""
    runs: dict[str, list[Run]] = {side: [] for side in SIDES}
    for round_number in range(rounds):
        for side in reversed(SIDES) if round_number % 2 == 0 else SIDES:
            engine = launcher.describe_engine(
                side, "kvscrub.bench.program", str(launcher.scratch), kind
            )
            run: Run = run_side_by_side([engine], started_at)[side]
            if side == "kvscrub" and not run["blocks_cleared"]:
                reason = "; ".join(run["limits"]) or "it cleared no block"
                raise InvalidValueError(f"kvscrub has no cost to measure here, because {reason}")
            runs[side].append(run)
    return runs


def _summarize(model: str, runs: dict[str, list[Run]]) -> Throughput:
    stock, ours = (
        figure_of([speed for run in runs[side] for speed in run["tokens_per_s"]]) for side in SIDES
    )
    return Throughput(
        model=model,
        load=runs["stock"][0]["load"],
        passes=sum(len(run["tokens_per_s"]) for run in runs["stock"]),
        stock_tokens_per_s=stock,
        kvscrub_tokens_per_s=ours,
        share_of_stock=ours["median"] / stock["median"],
    )
