"""The options of `kvscrub check`."""

import argparse

from kvscrub.commands.cli.arguments import Commands, refuse_extra
from kvscrub.commands.live_check.options import add_options


def add_parser(commands: Commands) -> None:
    check = commands.add_parser(
        "check",
        usage="kvscrub check [--json] [vllm serve] [MODEL] [flags of vllm serve]\n"
        "       kvscrub check URL [options]    (see: kvscrub check HOST:8000 --help)",
        help="test a running server's cache, or compare an engine without and with kvscrub",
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
    check.set_defaults(run=_run, misuse=lambda options, extra: None)


def add_live_parser(commands: Commands) -> None:
    """`check URL` has a parser of its own, because `check MODEL` passes --seed and more to vLLM."""
    check = commands.add_parser("check", allow_abbrev=False)
    add_options(check)
    check.set_defaults(run=_run_live, misuse=refuse_extra)


def _run_live(options: argparse.Namespace, extra: list[str]) -> int:
    from kvscrub.commands.live_check.command import run_live_check

    return run_live_check(options)


def _run(options: argparse.Namespace, serve_line: list[str]) -> int:
    from kvscrub.commands.check.command import run_check

    return run_check(serve_line, as_json=options.json)
