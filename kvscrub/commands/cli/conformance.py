"""The options of `kvscrub conformance`."""

import argparse
from importlib.util import find_spec

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.cli.arguments import Commands
from kvscrub.commands.redaction import is_flag_for_secret


def add_parser(commands: Commands) -> None:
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
    conformance.set_defaults(run=_run, misuse=_misuse)


def require_pytest(alternative: str = "") -> None:
    if find_spec("pytest") is None:
        raise InvalidValueError(
            f"the conformance tests need pytest; run `pip install pytest`{alternative}"
        )


def _misuse(options: argparse.Namespace, pytest_flags: list[str]) -> str | None:
    if any(map(is_flag_for_secret, pytest_flags)):
        # pytest would repeat its value.
        return "conformance takes no key or token"
    return None


def _run(options: argparse.Namespace, pytest_flags: list[str]) -> int:
    require_pytest()
    from kvscrub.commands.conformance.command import run_conformance

    return run_conformance(options.device, pytest_flags, as_json=options.json)
