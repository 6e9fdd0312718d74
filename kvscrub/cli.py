"""The `kvscrub` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from kvscrub.adapters.errors import KVScrubError

_EXIT_FAILED = 2
_EXIT_INTERRUPTED = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, engine_arguments = parser.parse_known_args(argv)
    try:
        if options.command == "check":
            from kvscrub.check.command import run_check

            return run_check(engine_arguments, as_json=options.json)
        if engine_arguments:
            parser.error(f"unrecognized arguments: {' '.join(engine_arguments)}")
        from kvscrub.info import run_info

        return run_info(as_json=options.json)
    except KVScrubError as error:
        print(f"kvscrub: {error}", file=sys.stderr)
        return _EXIT_FAILED
    except KeyboardInterrupt:
        print("kvscrub: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvscrub", description="Keeps stale cache bytes from vLLM's requests."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check",
        usage="kvscrub check [--json] [MODEL] [vLLM engine flags]",
        help="compare a real engine without and with kvscrub",
        description="Starts a vLLM engine without kvscrub and one with it, and shows what each "
        "lets a request see of earlier ones. MODEL is a folder or a Hugging Face name; without "
        "it, a tiny hybrid model is made on the spot. All other flags go to vLLM.",
        epilog="Exit status: 0 if the kvscrub column is clean, 1 if it is not, 2 if the check "
        "could not run.",
        # An abbreviation could swallow one of vLLM's flags.
        allow_abbrev=False,
    )
    info = commands.add_parser("info", help="show the platform, the versions and the back end")
    for command in (check, info):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
