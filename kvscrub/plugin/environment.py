"""A variable's value, without what Helm, YAML and env files leave on it."""

import os
import re

_IN_QUOTES = re.compile(r"""(["'])(.*)\1""", re.DOTALL)
# What YAML, and the Go templates of a Helm chart, write for a value that was left out.
_NO_VALUE = ("null", "~", "<nil>", "%!s(<nil>)", "<no value>")


def read_variable(name: str) -> str:
    """Return the cleaned value, which is empty if the variable is not set."""
    return clean_value(os.environ.get(name, ""))


def clean_value(typed: str) -> str:
    """`docker run --env-file` keeps a line's quotes, and Helm's `quote` can add a second pair."""
    value = typed.strip()
    while quoted := _IN_QUOTES.fullmatch(value):
        value = quoted[2].strip()
    return "" if value.lower() in _NO_VALUE else value
