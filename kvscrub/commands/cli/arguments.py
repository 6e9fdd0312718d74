"""What the commands' parsers share."""

import argparse
from collections.abc import Sequence
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def first_name(extra: list[str]) -> str | None:
    """The first argument without its value, because what follows a flag may be a key."""
    return extra[0].partition("=")[0] if extra else None


def refuse_extra(options: argparse.Namespace, extra: list[str]) -> str | None:
    return f"unrecognized arguments: {first_name(extra)}" if extra else None


def parts(valid: Sequence[str], typed: str) -> list[str]:
    by_letters = {part.replace("-", ""): part for part in valid}
    names = typed.lower().replace("-", "").replace("_", "").replace(",", " ").split()
    if not names or not by_letters.keys() >= set(names):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(valid)}, not {typed!r}")
    return [by_letters[name] for name in names]


def count(most: int, typed: str) -> int:
    if not typed.strip().isdecimal() or not 1 <= int(typed) <= most:
        raise argparse.ArgumentTypeError(f"give a number from 1 to {most}, not {typed!r}")
    return int(typed)
