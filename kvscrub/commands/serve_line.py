"""From the words that a user has pasted to the arguments of `vllm serve`. Imports no vLLM."""

import os
import re
import shlex

from kvscrub.adapters.errors import InvalidValueError

_COMMAND = re.compile(
    r"(?<![^\s'\"])(\S*/)?(vllm\s+serve"
    r"|python[\d.]*( -u)? -m vllm\.entrypoints\.(cli\.main serve|openai\.api_server))(?!\S)"
)
# A shell's prompt, and what starts a command without changing its options or its environment.
_LEAD_IN = re.compile(
    r"((\$|exec|nohup|env|time|uv run( --(active|frozen|locked|no-sync))*( --)?) )*"
)
_OTHER_PROGRAM = re.compile(r"(\S*/)?(docker|podman|kubectl|(ba)?sh|python[\d.]*|vllm)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=")
# Only a shell can give these a meaning: a pipe, a redirection, a second command or a variable.
_FOR_A_SHELL = re.compile(r"[|&;]+|\d?[<>]+&?\d?|\d?>+[\w./]+|\$\{?\w+\}?")
_STRAY = " \t\r\n\\\N{NO-BREAK SPACE}\N{BYTE ORDER MARK}"
# A shell makes one word of `8000\ --dtype`.
_GLUED_TO_FLAG = re.compile(r"\s*([^\s\\]+) +(--?[a-z]\S*)")
_ADVICE = "give only `vllm serve`, the model and vLLM's flags"


def as_engine_flags(arguments: list[str]) -> list[str]:
    """Check the model, given first or as `--model`, and put it first."""
    flags = _without_command(_without_strays(_split_if_quoted(arguments)))
    for word in flags:
        if _FOR_A_SHELL.fullmatch(word):
            raise _not_understood(word, "which only a shell can read")
    models = [flags.pop(0)] if flags and not flags[0].startswith("-") else []
    models += _take(flags, "--model")
    if len(models) > 1:
        raise InvalidValueError(f"give one model, not {' and '.join(models)}")
    configs = _take(flags, "--config")
    if len(configs) > 1:
        raise InvalidValueError(f"give one --config file, not {' and '.join(configs)}")
    # vLLM reads the file only if the flag and the file's name are two words.
    config = ["--config", _existing_config(configs[0])] if configs else []
    return [*map(_existing_model, models), *config, *flags]


def _split_if_quoted(arguments: list[str]) -> list[str]:
    if not arguments or not _is_line(arguments[0]):
        return arguments
    line = re.sub(r"(?m)^[ \t]*#.*\n|\\[ \t\r]*(\n|\Z)", "", arguments[0])
    try:
        return [*shlex.split(line.replace("\N{NO-BREAK SPACE}", " ")), *arguments[1:]]
    except ValueError as error:
        raise InvalidValueError(f"cannot split the quoted command: {error}") from None


def _is_line(argument: str) -> bool:
    """Whether it holds several words, and is not one path or one flag's value with a space."""
    if len(argument.split()) < 2 or os.path.exists(os.path.expanduser(argument)):
        return False
    return bool(_COMMAND.search(argument)) or not re.match(r"[./~]|-[\w.-]+=", argument)


def _without_strays(words: list[str]) -> list[str]:
    """A line that was wrapped with backslashes leaves those, and blanks, on words and as words."""
    cleaned: list[str] = []
    for word in words:
        if glued := _GLUED_TO_FLAG.fullmatch(word):
            cleaned += glued.groups()
        elif word.strip(_STRAY) or not word:
            cleaned.append(word.strip(_STRAY))
    return cleaned


def _without_command(words: list[str]) -> list[str]:
    lead_in = _LEAD_IN.match(" ".join(words))
    skipped = len(lead_in[0].split()) if lead_in else 0
    words = words[skipped:]
    line = " ".join(words)
    if command := _COMMAND.match(line):
        words, skipped = words[len(command[0].split()) :], 0
    elif assignment := _ASSIGNMENT.match(line):
        raise InvalidValueError(f"set {assignment[1]} before the word kvscrub, not after it")
    elif words and (skipped or _COMMAND.search(line) or _OTHER_PROGRAM.fullmatch(words[0])):
        raise _not_understood(_word_after_vllm(words))
    # Only the model may come before the flags.
    if len(words) > 1 and not any(word.startswith("-") for word in words[:2]):
        is_model = command or "/" in words[0]
        raise _not_understood(words[1] if is_model else words[0])
    return words


def _word_after_vllm(words: list[str]) -> str:
    """In `vllm bench` or `python -m other`, it is not the program that is unknown."""
    match [os.path.basename(words[0]).rstrip("0123456789."), *words[1:]]:
        case ["vllm", word, *_] | ["python", "-m", word, *_]:
            return word
    return words[0]


def _not_understood(word: str, why: str = "") -> InvalidValueError:
    # What follows = may be a key.
    name = word.partition("=")[0]
    return InvalidValueError(f"did not understand {name!r}{why and f', {why}'}; {_ADVICE}")


def _take(flags: list[str], name: str) -> list[str]:
    """Remove each use of a flag, and return its values."""
    values: list[str] = []
    for at in reversed(range(len(flags))):
        flag, equals, value = flags[at].partition("=")
        if flag == name:
            values.insert(0, value if equals else "".join(flags[at + 1 : at + 2]))
            del flags[at : at + (1 if equals else 2)]
    return values


def _existing_model(typed: str) -> str:
    """Refuse a missing folder now, where vLLM would go looking for it on the network."""
    if not typed.strip() or typed.startswith("-"):
        raise InvalidValueError("the model's name is empty")
    model = os.path.expanduser(typed)
    if model.startswith((".", os.sep)) and not os.path.exists(model):
        raise InvalidValueError(f"there is no model at {model}")
    return model


def _existing_config(typed: str) -> str:
    if not os.path.isfile(path := os.path.expanduser(typed)):
        raise InvalidValueError(f"--config needs a file, and there is none at {path!r}")
    return path
