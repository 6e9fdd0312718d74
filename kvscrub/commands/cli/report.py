"""The options of `kvscrub report`."""

import argparse
from functools import partial

from kvscrub.commands.cli.arguments import Commands, count, parts, refuse_extra
from kvscrub.commands.cli.conformance import require_pytest

_PARTS = ("conformance", "check", "bench")
_MOST_MINUTES = 24 * 60


def add_parser(commands: Commands) -> None:
    report = commands.add_parser(
        "report",
        help="run info, conformance, check and bench, and write one file to send back",
        description="Runs each part in a process of its own, and goes on if one fails. The parts "
        "are not given the environment variables that look like keys, tokens or passwords.",
        epilog="Exit status: 0 if every part passes, 1 if one does not, 2 if nothing was run.",
    )
    report.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a file that does not exist yet (default: kvscrub-report-DATE-TIME.json)",
    )
    report.add_argument(
        "--only",
        action="extend",
        type=partial(parts, _PARTS),
        metavar="PARTS",
        help=f"some of {', '.join(_PARTS)}, with commas between",
    )
    report.add_argument(
        "--timeout",
        type=partial(count, _MOST_MINUTES),
        default=60,
        metavar="MINUTES",
        help="how long each part may take (default: %(default)s)",
    )
    report.set_defaults(run=_run, misuse=refuse_extra)


def _run(options: argparse.Namespace, extra: list[str]) -> int:
    from kvscrub.commands.report.command import run_report

    chosen = options.only or _PARTS
    if "conformance" in chosen:
        require_pytest(", or leave them out with --only check,bench")
    return run_report(chosen, options.output, options.timeout, as_json=options.json)
