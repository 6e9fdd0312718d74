"""Reaching into an engine's objects. A hook that is not there stops start-up."""

import functools
from typing import Any

from kvscrub.adapters.errors import KVScrubError


class MissingHookError(KVScrubError, RuntimeError):
    def __init__(self, hook: str) -> None:
        super().__init__(hook)
        self.hook = hook

    def __str__(self) -> str:
        return (
            f"kvscrub cannot protect this vLLM: it has no {self.hook}. Install a vLLM release "
            "that kvscrub supports, or set KVSCRUB_MODE=off to run without protection."
        )


def require(owner: object, path: str) -> Any:
    """The value of a dotted attribute path that the plugin depends on."""
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise MissingHookError(f"{owner_name}.{path}") from None
