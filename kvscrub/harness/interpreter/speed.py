"""Removes work that Triton's interpreter repeats or never uses. No result changes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter


@functools.cache
def speed_up_interpreter() -> None:
    _skip_unused_overflow_checks()
    _patch_language_once_per_launch()


def _skip_unused_overflow_checks() -> None:
    """The interpreter computes one for each integer operation, and reads it only in debug mode."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once_per_launch() -> None:
    """The interpreter patches all of `triton.language` again for each call of a device function.

    That is a third of a typical launch. What it patches depends only on the function's module.
    """
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules: set[int] = set()

    def patch_once(function: Callable[..., object]) -> object:
        if id(function.__globals__) in patched_modules:
            return None
        patched_modules.add(id(function.__globals__))
        return patch_language(function)

    def launch_unpatched(executor: Any, *args: Any, **kwargs: Any) -> Any:
        # A launch undoes its patches when it ends.
        patched_modules.clear()
        try:
            return launch(executor, *args, **kwargs)
        finally:
            patched_modules.clear()

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_unpatched
