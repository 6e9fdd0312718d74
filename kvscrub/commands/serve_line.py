"""From the words that a user has pasted to the arguments of `vllm serve`. Imports no vLLM."""

import os
import re
import shlex

from kvscrub.adapters.errors import InvalidValueError

_COMMAND = re.compile(
    r"(\S*/)?(vllm serve|python[\d.]* -m vllm\.entrypoints\.(cli\.main serve|openai\.api_server))"
)
_MOST_WORDS_IN_COMMAND = 4
_ASSIGNMENT = re.compile(r"([A-Z_][A-Z0-9_]*)=")


def as_engine_flags(arguments: list[str]) -> list[str]:
    """Check the model, given first or as `--model`, and put it first."""
    flags = _without_command(_split_if_quoted(arguments))
    models = [flags.pop(0)] if flags and not flags[0].startswith("-") else []
    for at in reversed(range(len(flags))):
        flag, equals, value = flags[at].partition("=")
        if flag == "--model":
            models.append(value if equals else "".join(flags[at + 1 : at + 2]))
            del flags[at : at + (1 if equals else 2)]
    if len(models) > 1:
        raise InvalidValueError(f"give one model, not {' and '.join(models)}")
    return [*map(_existing_model, models), *flags]


def _split_if_quoted(arguments: list[str]) -> list[str]:
    if not arguments or not _COMMAND.search(arguments[0]):
        return arguments
    try:
        return [*shlex.split(arguments[0].replace("\\\n", "")), *arguments[1:]]
    except ValueError as error:
        raise InvalidValueError(f"cannot split the quoted command: {error}") from None


def _without_command(words: list[str]) -> list[str]:
    if words and (assignment := _ASSIGNMENT.match(words[0])):
        raise InvalidValueError(f"set {assignment[1]} before the word kvscrub, not after it")
    for length in range(2, _MOST_WORDS_IN_COMMAND + 1):
        if _COMMAND.fullmatch(" ".join(words[:length])):
            return words[length:]
    return list(words)


def _existing_model(typed: str) -> str:
    """Refuse a missing folder now, where vLLM would go looking for it on the network."""
    if not typed.strip() or typed.startswith("-"):
        raise InvalidValueError("the model's name is empty")
    model = os.path.expanduser(typed)
    if model.startswith((".", os.sep)) and not os.path.exists(model):
        raise InvalidValueError(f"there is no model at {model}")
    return model
