"""The `kvscrub` command. Each module in this folder has the options of one command or family.

A module's `add_parser` sets two functions, which take the options and the arguments that are left
over: `misuse` says what is wrong with them, if anything, and `run` returns the exit status. `run`
imports what it needs, so that no command waits for another's imports.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from io import StringIO

from kvscrub.adapters.errors import KVScrubError
from kvscrub.commands.cli import bench, check, conformance, fleet, info, report
from kvscrub.commands.installation import version_of
from kvscrub.commands.live_check.options import names_a_server
from kvscrub.commands.redaction import hide_secrets

_EXIT_FAILED = 2
_EXIT_INTERRUPTED = 128 + signal.SIGINT
_EXIT_PIPE_CLOSED = 128 + signal.SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    options, extra = _parse(arguments)
    try:
        status = int(options.run(options, extra))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_PIPE_CLOSED
    except KVScrubError as error:
        print(f"kvscrub: {hide_secrets(str(error), arguments)}", file=sys.stderr)
        return _EXIT_FAILED
    except KeyboardInterrupt:
        print("kvscrub: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser, errors = _parser(arguments), StringIO()
    try:
        # argparse's errors repeat what was typed.
        with redirect_stderr(errors):
            options, extra = parser.parse_known_args(arguments)
            if misuse := options.misuse(options, extra):
                parser.error(misuse)
    finally:
        sys.stderr.write(hide_secrets(errors.getvalue(), arguments))
    return options, extra


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvscrub", description="Keeps stale cache bytes from vLLM's requests."
    )
    version = version_of("kvscrub") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"kvscrub {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    if list(arguments[:1]) == ["check"] and names_a_server(arguments[1:]):
        check.add_live_parser(commands)
    else:
        for module in (check, fleet, info, bench, conformance, report):
            module.add_parser(commands)
    for command in commands.choices.values():
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
