"""From the arguments of `vllm serve` to an engine's options, through vLLM's own parser."""

import dataclasses
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.harness import interpreter
from kvscrub.harness.job import Job

DefaultModel = Callable[[Job], dict[str, Any]]
"""Makes a model for a job whose flags name none. Returns its engine options, `model` among them."""

_TOKENIZER_FILES = ("*token*", "vocab*", "*.model", "tekken*")
_UNRECOGNIZED = "unrecognized arguments: "


def read_flags(job: Job, default_model: DefaultModel) -> tuple[Any, list[str]]:
    """Return the `EngineArgs`, and the flags that were given but that only a server uses."""
    from vllm import EngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser(add_help=False))
    parser.error = partial(_refuse, typed=job["engine_flags"])
    for_engine = {field.name for field in dataclasses.fields(EngineArgs)} | {"model_tag"}
    for_server = vars(parser.parse_args([])).keys() - for_engine
    # With None for a default, a flag that was given shows even if it has vLLM's default value.
    parser.set_defaults(model=None, **dict.fromkeys(for_server))
    given = _parse(parser, job["engine_flags"])
    model = given.model_tag or given.model

    if job["interpreted"]:
        parser.set_defaults(**interpreter.ENGINE_DEFAULTS)
    options = default_model(job) if model is None else {"model": model}
    parser.set_defaults(**options, skip_tokenizer_init=_lacks_tokenizer(Path(options["model"])))
    namespace = _parse(parser, job["engine_flags"])
    namespace.model = options["model"]
    ignored = as_flags(name for name in for_server if getattr(given, name) is not None)
    return EngineArgs.from_cli_args(namespace), ignored


def as_flags(names: Iterable[str]) -> list[str]:
    return sorted(f"--{name.replace('_', '-')}" for name in names)


def _parse(parser: ArgumentParser, flags: list[str]) -> Namespace:
    from yaml import MarkedYAMLError

    try:
        return parser.parse_args(flags)
    except InvalidValueError:
        raise
    except MarkedYAMLError as error:
        # Its own message can quote a value, such as a key that starts with * or !.
        _refuse(f"the config file is not valid YAML {str(error.problem_mark).strip()}")
    # vLLM reads config files and dotted flags before argparse does, and lets any error through.
    except Exception as error:
        _refuse(f"{type(error).__name__}: {error}")


def _refuse(message: str, typed: Sequence[str] = ()) -> NoReturn:
    if message.startswith(_UNRECOGNIZED):
        # Only the names, since the value of a misspelt flag may be a key.
        flags = [word.partition("=")[0] for word in message.split() if word.startswith("-")]
        message = _UNRECOGNIZED + (" ".join(flags) or _stray_word(message, typed))
    raise InvalidValueError(f"vLLM does not take these flags: {message}") from None


def _stray_word(message: str, typed: Sequence[str]) -> str:
    """Name the word, unless it is from a config file or follows a flag that takes a secret."""
    word = message.removeprefix(_UNRECOGNIZED).partition(" ")[0]
    before = typed[: typed.index(word)] if word in typed else []
    flags = [each for each in before if each.startswith("-")]
    is_safe = flags and not re.search(r"(key|token|secret)(=|$)", flags[-1])
    return "a word that belongs to no flag" + (f": {word}" if is_safe else "")


def _lacks_tokenizer(model: Path) -> bool:
    """Whether a model's folder has no tokenizer. None is needed, since requests are token ids."""
    return model.is_dir() and not any(any(model.glob(name)) for name in _TOKENIZER_FILES)
