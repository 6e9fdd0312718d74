"""Reading attributes of vLLM's objects: those that must be there, and those that may be absent."""

import functools
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kvscrub.adapters.errors import KVScrubError

T = TypeVar("T")


class MissingHookError(KVScrubError, RuntimeError):
    def __init__(self, hook: str) -> None:
        super().__init__(hook)
        self.hook = hook

    def __str__(self) -> str:
        return (
            f"kvscrub cannot protect this vLLM: it has no {self.hook}. Install a vLLM release "
            "that kvscrub supports, or set KVSCRUB_MODE=off to run without protection."
        )


def require(owner: object, path: str) -> Any:  # noqa: ANN401
    """Return the value at a dotted attribute path, or raise `MissingHookError` to stop start-up."""
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise MissingHookError(f"{owner_name}.{path}") from None


@dataclass(frozen=True)
class Definition:
    """A place in vLLM's or a vendor's source that defines an attribute in some releases."""

    owner: str
    """`module`, or `module:Class`."""
    since: str | None = None
    """The first release that has it there. None stands for the oldest supported one."""
    until: str | None = None
    """The last release that has it there. None if the newest one still does."""


class Probe(Generic[T]):
    """An attribute that only some releases or some classes have.

    At run time a renamed attribute looks like an absent one, and absence often means "safe to
    clear". So a probe names its definitions, and a test checks them in each release's source.
    Use a probe wherever you would write `hasattr`, or `getattr` with a default.
    """

    def __init__(self, name: str, *definitions: Definition) -> None:
        self.name = name
        self.definitions = definitions

    def exists_on(self, owner: object) -> bool:
        return hasattr(owner, self.name)

    def read(self, owner: object) -> T | None:
        """Return the attribute, or None if `owner` lacks it."""
        return getattr(owner, self.name, None)
