"""The options of `kvscrub check URL`. Every command loads this file, so it imports little."""

import argparse
import os
import re
from collections.abc import Sequence
from functools import partial

SHORTEST_PROMPT = 32
_URL = re.compile(r"(?i)https?://.*|([^/\s]*@)?([\w.-]+|\[[\da-f:.]+\]):\d+(/.*)?")
_SWITCHES = ("--json", "--dry-run")


def names_a_server(arguments: Sequence[str]) -> bool:
    """Whether the first of `check`'s arguments that is no flag's value is a URL, not a model."""
    is_value = False
    for argument in arguments:
        if argument.startswith("-"):
            is_value = "=" not in argument and argument not in _SWITCHES
        elif is_value:
            is_value = False
        else:
            return bool(_URL.fullmatch(argument.strip())) and not os.path.exists(argument)
    return False


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Sends prompts of its own to a running deployment, cold and again warm, and compares the "
        "answers. It needs only /v1/completions. If the server has an API key, put it in "
        "VLLM_API_KEY."
    )
    parser.epilog = (
        "Exit status: 0 if hits are right and salts are kept apart, 1 after a finding or if the "
        "server failed or refused, 2 if the check showed nothing or the call is wrong."
    )
    parser.add_argument("url", metavar="URL", help="http://..., https://... or HOST:PORT")
    parser.add_argument("--model", help="the served model or adapter (default: the only model)")
    for flag, least, most, default, text in [
        ("--replicas", 1, 256, 1, "how many replicas a router spreads requests over"),
        ("--rounds", 1, 100, 3, "how many lengths each kind of request is tried at"),
        ("--max-prompt-tokens", SHORTEST_PROMPT, 1 << 20, 4096, "the longest prompt"),
        ("--concurrency", 1, 256, 8, "the most requests at a time"),
        ("--evict-tokens", 0, 10**9, 0, "tokens to send, to push blocks into an offload tier"),
        ("--block-size", 8, 1 << 16, None, "the block size, if the server reports no hits"),
        ("--seed", 0, 10**18, None, "repeat that run's prompts and salts, to hit what it cached"),
    ]:
        parser.add_argument(
            flag,
            type=partial(_number, least, most),
            default=default,
            metavar="N",
            help=text if default is None else f"{text} (default: {default})",
        )
    parser.add_argument("--dry-run", action="store_true", help="state the load, and send no prompt")


def _number(least: int, most: int, typed: str) -> int:
    # vLLM's log gives the size of its cache with commas.
    digits = re.sub(r"[,_](?=\d{3})", "", typed.strip())
    if not digits.isdecimal() or not least <= int(digits) <= most:
        raise argparse.ArgumentTypeError(f"give a number from {least} to {most:,}, not {typed!r}")
    return int(digits)
