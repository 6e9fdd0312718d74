"""`kvscrub bench --end-to-end`: a real engine's tokens per second, without and with the plugin."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.bench.pairs import share_of
from kvscrub.commands.bench.program import Run
from kvscrub.commands.bench.report import Throughput, Throughputs, render_throughputs
from kvscrub.commands.bench.timing import figure_of
from kvscrub.commands.installation import describe_machine
from kvscrub.commands.launcher import EngineLauncher, launching_engines
from kvscrub.commands.supervisor import run_side_by_side
from kvscrub.integration.selection import integration_for
from kvscrub.plugin.environment import read_variable

_SECONDS_PER_LOAD = 16
_SETTINGS_TO_COMPARE = {
    "KVSCRUB_MODE": "free",
    "KVSCRUB_ON_NAN": "off",
    # Short enough for blocks to expire during the passes.
    "KVSCRUB_RETENTION": "1s",
    "KVSCRUB_STRICT": "on",
    "KVSCRUB_VERIFY": "off",
    "KVSCRUB_SCRUB_PERIOD": "off",
}


def run_throughput(
    arguments: list[str],
    shapes: Sequence[str],
    rounds: int | None,
    seconds: int | None,
    each_setting: bool,
    as_json: bool,
) -> int:
    with launching_engines("bench", arguments) as launcher:
        # Interpreted passes say nothing of a real cost, so by default run the fewest.
        seconds = seconds or (0 if launcher.is_interpreted else _SECONDS_PER_LOAD)
        _refuse_unsupported(launcher, shapes)
        all_settings = _settings_to_time(each_setting)
        results = list(_measure(launcher, shapes, all_settings, rounds or 1, seconds))

    machine = describe_machine()
    if as_json:
        context = {"mode": launcher.settings.mode.value, "interpreted": launcher.is_interpreted}
        print(json.dumps({**machine, **context, "models": results}, indent=2))
    else:
        print(render_throughputs(machine, launcher.is_interpreted, results))
    return 0


def _settings_to_time(each_setting: bool) -> list[dict[str, str]]:
    """Return the variables of each engine: the user's own, or the defaults and then each one."""
    if each_setting:
        return [{}, *({name: value} for name, value in _SETTINGS_TO_COMPARE.items())]
    typed = {name: read_variable(name) for name in _SETTINGS_TO_COMPARE}
    return [{name: value for name, value in typed.items() if value}]


def _measure(
    launcher: EngineLauncher,
    shapes: Sequence[str],
    all_settings: list[dict[str, str]],
    rounds: int,
    seconds: int,
) -> Iterator[Throughputs]:
    """Start one engine at a time, so that each is alone on the device."""
    started_at = time.monotonic()

    def run_engine(shape: str, settings: dict[str, str]) -> Run:
        engine = launcher.describe_engine(
            "kvscrub", "kvscrub.commands.bench.program", str(launcher.scratch), shape, str(seconds)
        )
        environment = engine.environment | dict.fromkeys(_SETTINGS_TO_COMPARE, "") | settings
        results = run_side_by_side([replace(engine, environment=environment)], started_at)
        run: Run = results[engine.name]
        return run

    for shape in dict.fromkeys(shapes):
        for settings in all_settings:
            runs = [run_engine(shape, settings) for _ in range(rounds)]
            is_random = Path(runs[0]["model"]).is_relative_to(launcher.scratch)
            model = f"{shape}, random weights" if is_random else runs[0]["model"]
            loads = {name: _summarize(runs, name) for name in runs[0]["pairs"]}
            yield Throughputs(model=model, settings=settings, loads=loads)
        # The flags named a model, so there is no other shape to run.
        if not is_random:
            return


def _refuse_unsupported(launcher: EngineLauncher, shapes: Sequence[str]) -> None:
    has_mamba2 = integration_for(launcher.device.type).tiny_hybrid().recurrent_layer == "Mamba2"
    if "hybrid" in shapes and not has_mamba2:
        raise InvalidValueError("the hybrid shape has Mamba2 layers, which this device cannot run")


def _summarize(runs: list[Run], load_name: str) -> Throughput:
    pairs = [pair for run in runs for pair in run["pairs"][load_name]["tokens_per_s"]]
    share = share_of([pair["kvscrub"] / pair["stock"] for pair in pairs])
    return Throughput(
        load=runs[0]["pairs"][load_name]["load"],
        passes=len(pairs),
        stock_tokens_per_s=figure_of([pair["stock"] for pair in pairs]),
        kvscrub_tokens_per_s=figure_of([pair["kvscrub"] for pair in pairs]),
        share_of_stock=share["median"],
        share_interval=(share["low"], share["high"]),
    )
