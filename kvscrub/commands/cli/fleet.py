"""The options of `kvscrub status`, `audit`, `reset` and `forget`, which call running servers."""

import argparse
import re
from functools import partial

from kvscrub.commands.cli.arguments import Commands, count, first_name
from kvscrub.commands.redaction import is_flag_for_secret

_STATUS_SECONDS = 10
_ADMIN_SECONDS = 60
_MOST_SECONDS = 3600
_FLAG = re.compile(r"--[a-z][a-z_-]{0,30}")
_NO_SECRETS = (
    "keys and salts are never taken from the command line; put the keys in VLLM_API_KEY and "
    "KVSCRUB_ADMIN_KEY, and see --help for files and salts"
)


def add_parser(commands: Commands) -> None:
    status = _add_command(
        commands,
        "status",
        "show whether running servers are protected, and their settings",
        "every worker is protected",
        _STATUS_SECONDS,
    )
    status.add_argument(
        "--ready",
        action="store_true",
        help="for a readiness probe: if KVSCRUB_MODE is off here, any answer exits 0",
    )

    audit = _add_admin_command(
        commands,
        "audit",
        "search running servers' caches, or one tenant's blocks, for damage and leftover data",
        "every server has answered, whatever it found",
    )
    _add_salt_options(audit, "audit only the tenant")

    reset = _add_admin_command(
        commands,
        "reset",
        "drop the prefix cache and zero every block, on running servers",
        "every server has erased everything",
    )
    _add_erasure_options(reset, "end running requests, which are otherwise recomputed")

    forget = _add_admin_command(
        commands,
        "forget",
        "erase one tenant's blocks on running servers, given its cache_salt on standard input",
        "every server has erased all of the tenant's data",
    )
    _add_salt_options(forget, "forget the tenant")
    _add_erasure_options(forget, "end the tenant's unfinished requests, and do not wait for them")
    forget.add_argument(
        "--reason", metavar="TEXT", help="for the receipts and the servers' logs, such as a ticket"
    )


def _add_command(
    commands: Commands, name: str, purpose: str, success: str, seconds: int
) -> argparse.ArgumentParser:
    command = commands.add_parser(
        name,
        help=purpose,
        description=f"{purpose[0].upper()}{purpose[1:]}. All servers are called at once.",
        epilog=f"Exit status: 0 if {success}, 1 if not, and 2 for a wrong call.",
        # --api-key KEY must not pass for --api-key-file.
        allow_abbrev=False,
    )
    command.add_argument(
        "urls",
        nargs="+",
        metavar="URL",
        help="a server, such as localhost:8000, or a name with an address for each server",
    )
    command.add_argument(
        "--timeout",
        type=partial(count, _MOST_SECONDS),
        default=seconds,
        metavar="SECONDS",
        help="how long a server has, with the retries after a refusal (default: %(default)s)",
    )
    command.add_argument(
        "--api-key-file",
        metavar="FILE",
        help="a file with the API key, or - for standard input (default: $VLLM_API_KEY)",
    )
    command.set_defaults(run=_run, misuse=_misuse)
    return command


def _add_admin_command(
    commands: Commands, name: str, purpose: str, success: str
) -> argparse.ArgumentParser:
    command = _add_command(commands, name, purpose, success, _ADMIN_SECONDS)
    command.add_argument(
        "--admin-key-file",
        metavar="FILE",
        help="a file with the admin key, or - for standard input (default: $KVSCRUB_ADMIN_KEY)",
    )
    return command


def _add_salt_options(command: argparse.ArgumentParser, action: str) -> None:
    source = command.add_mutually_exclusive_group()
    source.add_argument(
        "--salt-file",
        metavar="FILE",
        help=f"{action} whose salt is in this file, or on standard input for -",
    )
    source.add_argument(
        "--salt-env", metavar="NAME", help=f"{action} whose salt is in this environment variable"
    )


def _add_erasure_options(command: argparse.ArgumentParser, abort_help: str) -> None:
    command.add_argument("--abort", action="store_true", help=abort_help)
    command.add_argument(
        "--allow-unreached",
        action="store_true",
        help="exit 0 even if a server names a store that it could not erase",
    )


def _misuse(options: argparse.Namespace, extra: list[str]) -> str | None:
    flag = first_name([word for word in extra if word.startswith("-")])
    if flag is None:
        return None
    # Only a flag's name is repeated. Anything else could be a key or a salt.
    if _FLAG.fullmatch(flag) and not is_flag_for_secret(flag):
        return f"{options.command} does not take {flag}"
    return _NO_SECRETS


def _run(options: argparse.Namespace, later_urls: list[str]) -> int:
    from kvscrub.commands.fleet.command import run_on_fleet

    return run_on_fleet([*options.urls, *later_urls], options)
