"""The `kvscrub` command."""

import argparse
import math
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from functools import partial
from importlib.util import find_spec
from io import StringIO

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.commands.installation import version_of
from kvscrub.commands.redaction import hide_secrets, is_flag_for_secret

_EXIT_FAILED = 2
_EXIT_INTERRUPTED = 128 + signal.SIGINT
_BENCH_PARTS = ("blocks", "states", "set-up")
_REPORT_PARTS = ("conformance", "check", "bench")
_SHAPES = ("8b", "1b", "hybrid")
_END_TO_END_FLAGS = {
    "--shapes": "shapes",
    "--rounds": "rounds",
    "--seconds": "seconds",
    "--each-setting": "each_setting",
}
_MOST_ROUNDS = 100
_MOST_SECONDS = 3600
_MOST_MINUTES = 24 * 60


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    options, engine_arguments = _parse(arguments)
    try:
        return _run(options, engine_arguments)
    except KVScrubError as error:
        print(f"kvscrub: {hide_secrets(str(error), arguments)}", file=sys.stderr)
        return _EXIT_FAILED
    except KeyboardInterrupt:
        print("kvscrub: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser, errors = _parser(), StringIO()
    try:
        # argparse's errors repeat what was typed.
        with redirect_stderr(errors):
            options, engine_arguments = parser.parse_known_args(arguments)
            if misuse := _misuse(options, engine_arguments):
                parser.error(misuse)
    finally:
        sys.stderr.write(hide_secrets(errors.getvalue(), arguments))
    return options, engine_arguments


def _run(options: argparse.Namespace, engine_arguments: list[str]) -> int:
    if options.command == "check":
        from kvscrub.commands.check.command import run_check

        return run_check(engine_arguments, as_json=options.json)
    if options.command == "conformance":
        _require_pytest("")
        from kvscrub.commands.conformance.command import run_conformance

        return run_conformance(options.device, engine_arguments, as_json=options.json)
    if options.command == "report":
        from kvscrub.commands.report.command import run_report

        parts = options.only or _REPORT_PARTS
        if "conformance" in parts:
            _require_pytest(", or leave them out with --only check,bench")
        return run_report(parts, options.output, options.timeout, as_json=options.json)
    if options.command == "info":
        from kvscrub.commands.info import run_info

        return run_info(as_json=options.json)
    if options.command == "status":
        from kvscrub.commands.server_status.command import run_status

        return run_status(options.url, as_json=options.json)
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


def _require_pytest(alternative: str) -> None:
    if find_spec("pytest") is None:
        raise InvalidValueError(
            f"the conformance tests need pytest; run `pip install pytest`{alternative}"
        )


def _misuse(options: argparse.Namespace, engine_arguments: list[str]) -> str | None:
    # What follows a flag may be a key.
    unknown = engine_arguments[0].partition("=")[0] if engine_arguments else None
    if options.command == "bench" and options.end_to_end:
        if options.only or options.memory_gib:
            return "--only and --memory-gib do not go with --end-to-end"
    elif options.command == "bench":
        given = [flag for flag, name in _END_TO_END_FLAGS.items() if vars(options)[name]]
        if unknown or given:
            return f"without --end-to-end, bench does not take: {unknown or given[0]}"
    elif options.command in ("info", "report") and engine_arguments:
        return f"unrecognized arguments: {unknown}"
    elif options.command == "conformance" and any(map(is_flag_for_secret, engine_arguments)):
        # pytest would repeat its value.
        return "conformance takes no key or token"
    elif options.command == "status" and engine_arguments:
        # The arguments are not repeated, because one could be a key or hold a password.
        return "status takes only one URL and --json; put the server's API key in VLLM_API_KEY"
    return None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvscrub", description="Keeps stale cache bytes from vLLM's requests."
    )
    version = version_of("kvscrub") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"kvscrub {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check",
        usage="kvscrub check [--json] [vllm serve] [MODEL] [flags of vllm serve]",
        help="compare a real engine without and with kvscrub",
        description="Starts a vLLM engine without kvscrub and one with it, and shows what each "
        "lets a request see of earlier ones. It also tries each feature that is in force, such as "
        "forget and recovery from a NaN. MODEL is a folder or a Hugging Face name; without "
        "it, a tiny hybrid model is made on the spot. All other flags go to vLLM, except "
        "those for the API server, a shared KV store or other machines, which it names.",
        epilog="Exit status: 0 if the kvscrub column is clean, 1 if it is not, 2 if the check "
        "could not run.",
        # An abbreviation could swallow one of vLLM's flags.
        allow_abbrev=False,
    )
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
    _add_bench_options(bench)
    conformance = commands.add_parser(
        "conformance",
        usage="kvscrub conformance [--json] [--device DEVICE] [pytest flags]",
        help="test this machine's back ends byte by byte",
        description="Runs the tests of what every back end promises, with each back end of the "
        "device's vendor and with torch. It needs pytest, which gets all other flags, such as "
        "-k acme or -x.",
        epilog="Exit status: 0 if no test fails, 1 if one does, 2 if the tests could not run.",
        allow_abbrev=False,
    )
    conformance.add_argument("--device", help="a torch device (default: the one that vLLM uses)")
    report = commands.add_parser(
        "report",
        help="run info, conformance, check and bench, and write one file to send back",
        description="Runs each part in a process of its own, and goes on if one fails. The parts "
        "are not given the environment variables that look like keys, tokens or passwords.",
        epilog="Exit status: 0 if every part passes, 1 if one does not, 2 if nothing was run.",
    )
    _add_report_options(report)
    info = commands.add_parser(
        "info",
        help="show the platform, the versions, vLLM's plugins, the vendors and the back end",
        epilog="With KVSCRUB_STRICT=on, the exit status is 1 if the plugin would not run or would "
        "stop start-up.",
    )
    status = commands.add_parser(
        "status",
        help="show whether a running server is protected",
        description="Reads a vLLM server's kvscrub status route, or else its metrics. If the "
        "server has an API key, put it in VLLM_API_KEY.",
        epilog="Exit status: 0 if every worker is protected, 1 if one is not or the server shows "
        "no sign of kvscrub, 2 if the server cannot be asked.",
    )
    status.add_argument("url", metavar="URL", help="the server, such as localhost:8000")
    for command in (check, bench, conformance, report, info, status):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _add_bench_options(bench: argparse.ArgumentParser) -> None:
    bench.add_argument(
        "--only",
        action="extend",
        type=partial(_parts, _BENCH_PARTS),
        metavar="PARTS",
        help=f"some of {', '.join(_BENCH_PARTS)}, with commas between",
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
        type=partial(_parts, _SHAPES),
        metavar="SHAPES",
        help=f"the random models to time: some of {', '.join(_SHAPES)}, with commas between "
        "(default: 8b, which has 16 GB of weights)",
    )
    bench.add_argument(
        "--rounds",
        type=partial(_count, _MOST_ROUNDS),
        metavar="N",
        help="engines to start, one after another, for each result (default: 1)",
    )
    bench.add_argument(
        "--seconds",
        type=partial(_count, _MOST_SECONDS),
        metavar="N",
        help="how long an engine runs each load; more gives a narrower interval (default: 16)",
    )
    bench.add_argument(
        "--each-setting",
        action="store_true",
        help="time the defaults, and then a change of each setting in turn, and not the settings "
        "in the environment",
    )


def _add_report_options(report: argparse.ArgumentParser) -> None:
    report.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a file that does not exist yet (default: kvscrub-report-DATE-TIME.json)",
    )
    report.add_argument(
        "--only",
        action="extend",
        type=partial(_parts, _REPORT_PARTS),
        metavar="PARTS",
        help=f"some of {', '.join(_REPORT_PARTS)}, with commas between",
    )
    report.add_argument(
        "--timeout",
        type=partial(_count, _MOST_MINUTES),
        default=60,
        metavar="MINUTES",
        help="how long each part may take (default: %(default)s)",
    )


def _parts(valid: Sequence[str], typed: str) -> list[str]:
    by_letters = {part.replace("-", ""): part for part in valid}
    names = typed.lower().replace("-", "").replace("_", "").replace(",", " ").split()
    if not names or not by_letters.keys() >= set(names):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(valid)}, not {typed!r}")
    return [by_letters[name] for name in names]


def _gibibytes(typed: str) -> float:
    try:
        value = float(typed.strip().lower().removesuffix("b").removesuffix("i").removesuffix("g"))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"give a positive number of GiB, not {typed!r}")
    return value


def _count(most: int, typed: str) -> int:
    if not typed.strip().isdecimal() or not 1 <= int(typed) <= most:
        raise argparse.ArgumentTypeError(f"give a number from 1 to {most}, not {typed!r}")
    return int(typed)
