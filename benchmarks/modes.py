"""Tokens per second in each mode, with less noise than one engine after another gives.

The models and the load are those of `kvscrub bench --end-to-end`. But here all six engines stay up
and take turns pass by pass, so that a drift of the machine falls on every mode alike. That needs
a GPU of 80 GB. Arguments are vLLM's engine flags.
"""

import os
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import kvscrub
from kvscrub.bench.program import INTERPRETED_LOAD, LOAD, tokens_per_second
from kvscrub.bench.timing import figure_of
from kvscrub.harness.engine_process import Report, running_engine, serve
from kvscrub.harness.job import Job
from kvscrub.harness.launcher import EngineLauncher, launching_engines
from kvscrub.harness.supervisor import Engine, run_side_by_side

# Enough for all the requests at once.
CACHE_BYTES = {"dense": 4 << 30, "hybrid": 9 << 30}
MODES = ("off", "allocate", "free")
ROUNDS = 9
AS_ENGINE = "--as-engine"
ENGINES = [f"{kind} {mode}" for kind in CACHE_BYTES for mode in MODES]
TURNS = [
    f"{kind} {MODES[(number + place) % len(MODES)]}"
    for number in range(ROUNDS)
    for kind in CACHE_BYTES
    for place in range(len(MODES))
]


def wait_for(*files: Path) -> None:
    while not all(file.exists() for file in files):
        time.sleep(0.02)


def take_turns(shared: Path, name: str, job: Job, report: Report) -> list[float]:
    from kvscrub.bench.models import describe_model

    describe = partial(describe_model, name.split()[0], Path(job["scratch"]))
    load = INTERPRETED_LOAD if job["interpreted"] else LOAD
    speeds: list[float] = []
    with running_engine(job, describe, report) as llm:
        vocabulary = llm.llm_engine.model_config.get_vocab_size()
        tokens_per_second(llm, load, vocabulary, seed=0)
        (status,) = kvscrub.status(llm)
        if status["mode"] != "off" and not status["blocks_cleared"]:
            raise kvscrub.KVScrubError(f"kvscrub cleared no block: {status['limits']}")
        (shared / name).touch()
        wait_for(*(shared / engine for engine in ENGINES))
        for turn in (turn for turn, engine in enumerate(TURNS) if engine == name):
            wait_for(*(shared / f"turn {earlier}" for earlier in range(turn)))
            speeds.append(tokens_per_second(llm, load, vocabulary, seed=1 + len(speeds)))
            report(f"{speeds[-1]:,.1f} tokens per second")
            (shared / f"turn {turn}").touch()
        # A shutdown would disturb the last turns.
        wait_for(shared / f"turn {len(TURNS) - 1}")
    return speeds


def engine_named(name: str, launcher: EngineLauncher) -> Engine:
    kind, mode = name.split()
    sizes = [f"--kv-cache-memory-bytes={CACHE_BYTES[kind]}", "--gpu-memory-utilization=0.05"]
    sized = replace(launcher, engine_flags=sizes + launcher.engine_flags)
    engine = sized.describe_engine(
        "kvscrub", Path(__file__).stem, AS_ENGINE, str(sized.scratch), name
    )
    folders = [str(Path(__file__).parent), engine.environment.get("PYTHONPATH")]
    settings = {"KVSCRUB_MODE": mode, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    return replace(engine, name=name, environment=engine.environment | settings)


def cell(samples: list[float], form: str) -> str:
    figure = figure_of(samples)
    return f"{figure['median']:{form}} ± {figure['spread']:{form}}"


def main() -> None:
    with launching_engines("benchmark", sys.argv[1:]) as launcher:
        engines = [engine_named(name, launcher) for name in ENGINES]
        speeds = run_side_by_side(engines, time.monotonic())

    print("| Model | Stock, tokens per second | `allocate` | `free` |\n|---|--:|--:|--:|")
    for kind in CACHE_BYTES:
        stock, *others = (speeds[f"{kind} {mode}"] for mode in MODES)
        shares = ([ours / its for ours, its in zip(one, stock, strict=True)] for one in others)
        cells = [kind, cell(stock, ",.0f"), *(cell(share, ".1%") for share in shares)]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    if sys.argv[1:2] == [AS_ENGINE]:
        serve(partial(take_turns, Path(sys.argv[2]), sys.argv[3]))
    else:
        main()
