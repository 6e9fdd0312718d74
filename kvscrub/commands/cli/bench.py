"""The options of `kvscrub bench`."""

import argparse
import math
from functools import partial

from kvscrub.commands.cli.arguments import Commands, count, first_name, parts

_PARTS = ("blocks", "states", "set-up")
_SHAPES = ("8b", "1b", "hybrid")
_END_TO_END_FLAGS = {
    "--shapes": "shapes",
    "--rounds": "rounds",
    "--seconds": "seconds",
    "--each-setting": "each_setting",
}
_MOST_ROUNDS = 100
_MOST_SECONDS = 3600


def add_parser(commands: Commands) -> None:
    bench = commands.add_parser(
        "bench",
        usage="kvscrub bench [--json] [--only PARTS] [--memory-gib GIB]\n"
        "       kvscrub bench --end-to-end [--json] [--each-setting] [--seconds N] [--rounds N]\n"
        "                     [--shapes SHAPES | MODEL] [flags of vllm serve]",
        help="time kvscrub beside vLLM's own zeroer, or an engine without and with it",
        description="Checks the bytes of each of kvscrub's calls, then times it beside its peers "
        "on this machine's device.",
        allow_abbrev=False,
    )
    bench.add_argument(
        "--only",
        action="extend",
        type=partial(parts, _PARTS),
        metavar="PARTS",
        help=f"some of {', '.join(_PARTS)}, with commas between",
    )
    bench.add_argument(
        "--memory-gib",
        type=_gibibytes,
        metavar="GIB",
        help="the most that its tensors may take (default: 60%% of what is free, and on a CPU "
        "at most 4)",
    )
    bench.add_argument(
        "--end-to-end",
        action="store_true",
        help="measure a real engine's tokens per second instead; without MODEL, those of a model "
        "with random weights",
    )
    bench.add_argument(
        "--shapes",
        action="extend",
        type=partial(parts, _SHAPES),
        metavar="SHAPES",
        help=f"the random models to time: some of {', '.join(_SHAPES)}, with commas between "
        "(default: 8b, which has 16 GB of weights)",
    )
    bench.add_argument(
        "--rounds",
        type=partial(count, _MOST_ROUNDS),
        metavar="N",
        help="engines to start, one after another, for each result (default: 1)",
    )
    bench.add_argument(
        "--seconds",
        type=partial(count, _MOST_SECONDS),
        metavar="N",
        help="how long an engine runs each load; more gives a narrower interval (default: 16)",
    )
    bench.add_argument(
        "--each-setting",
        action="store_true",
        help="time the defaults, and then a change of each setting in turn, and not the settings "
        "in the environment",
    )
    bench.set_defaults(run=_run, misuse=_misuse)


def _misuse(options: argparse.Namespace, engine_arguments: list[str]) -> str | None:
    if options.end_to_end:
        if options.only or options.memory_gib:
            return "--only and --memory-gib do not go with --end-to-end"
        return None
    given = [flag for flag, name in _END_TO_END_FLAGS.items() if vars(options)[name]]
    if unwanted := first_name(engine_arguments + given):
        return f"without --end-to-end, bench does not take: {unwanted}"
    return None


def _run(options: argparse.Namespace, engine_arguments: list[str]) -> int:
    if options.end_to_end:
        from kvscrub.commands.bench.throughput import run_throughput

        shapes = options.shapes or _SHAPES[:1]
        return run_throughput(
            engine_arguments,
            shapes,
            options.rounds,
            options.seconds,
            options.each_setting,
            options.json,
        )
    from kvscrub.commands.bench.command import run_bench

    return run_bench(options.only, options.memory_gib, as_json=options.json)


def _gibibytes(typed: str) -> float:
    try:
        value = float(typed.strip().lower().removesuffix("b").removesuffix("i").removesuffix("g"))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"give a positive number of GiB, not {typed!r}")
    return value
