"""Keeps keys, tokens and passwords out of what the commands print."""

import os
import re
from collections.abc import Iterator, Sequence

_HIDDEN = "***"
# Not "tokens", with which many of vLLM's limits end.
_SECRET_WORD = (
    r"(?:keys?|token|secret|password|passwd|passphrase|credentials?|authorization|salt"
    r"|sig|signature)"
)
_SECRET_NAME = re.compile(rf"(?i){_SECRET_WORD}$")
_NAMED_SECRET = re.compile(
    rf"""(?ix) (?P<name> {_SECRET_WORD} (?: ["']:\s* | = ) | Bearer\ )
    (?P<value> "[^"]*" | '[^']*' | \[[^\]]*\] | [^\s,"')}}]+ )"""
)
# A password can hold a slash that nobody has escaped. Digits before a slash are a port.
_LOGIN_IN_URL = re.compile(
    r"""(?P<name>://)(?P<value>[^/\s:]*:(?!\d+/)[^\s"']{1,512}|[^/\s]+)(?=@)"""
)
# pydantic shortens the input that it repeats, which can part a secret from its name.
_PYDANTIC_INPUT = re.compile(r"(?P<name>input_value=).*?(?=, input_type=)")
_SHORTEST_VARIABLE = 6
"""A shorter value of a variable is a switch, such as `1` or `true`."""


def hide_secrets(text: str, arguments: Sequence[str] = ()) -> str:
    """Hide the secrets in `arguments` and the environment, and any that `text` names as one."""
    for secret in sorted(filter(None, _secrets(arguments)), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _HIDDEN, text)
    for pattern in (_PYDANTIC_INPUT, _NAMED_SECRET, _LOGIN_IN_URL):
        text = pattern.sub(rf"\g<name>{_HIDDEN}", text)
    return text


def is_flag_for_secret(argument: str) -> bool:
    return argument.startswith("--") and bool(_SECRET_NAME.search(argument.partition("=")[0]))


def _secrets(arguments: Sequence[str]) -> Iterator[str]:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_VARIABLE:
            yield value
    yield from _values_of_flags_for_secrets(arguments)
    for argument in arguments:
        # A whole command line can be pasted in quotes, as one argument.
        yield from (value.strip("\"'") for value in _values_of_flags_for_secrets(argument.split()))
        for pattern in (_NAMED_SECRET, _LOGIN_IN_URL):
            yield from (match["value"].strip("\"'") for match in pattern.finditer(argument))


def _values_of_flags_for_secrets(arguments: Sequence[str]) -> Iterator[str]:
    follows_flag_for_secret = False
    for argument in arguments:
        if argument.startswith("--"):
            follows_flag_for_secret = is_flag_for_secret(argument)
        elif follows_flag_for_secret:
            yield argument
