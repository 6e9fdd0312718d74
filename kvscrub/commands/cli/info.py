"""The options of `kvscrub info`."""

import argparse

from kvscrub.commands.cli.arguments import Commands, refuse_extra


def add_parser(commands: Commands) -> None:
    info = commands.add_parser(
        "info",
        help="show the platform, the versions, vLLM's plugins, the vendors and the back end",
        epilog="With KVSCRUB_STRICT=on, the exit status is 1 if the plugin would not run or would "
        "stop start-up.",
    )
    info.set_defaults(run=_run, misuse=refuse_extra)


def _run(options: argparse.Namespace, extra: list[str]) -> int:
    from kvscrub.commands.info import run_info

    return run_info(as_json=options.json)
