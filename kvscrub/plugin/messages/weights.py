"""What a worker tells the engine about its weights."""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from typing import NamedTuple, TypeAlias

OnWrite: TypeAlias = Callable[[int | None], None]
"""Takes the id of an adapter that the worker has loaded, or None if the weights may be new."""

_FLAG_BYTES = 8


class WeightsDigest(NamedTuple):
    readable: str
    """A digest of the weights that could be read."""
    unread: str
    """It is empty if that was all of them. Otherwise it names the checkpoint in a worker's first
    answer, and is random in every later one, because anything may have written to them since."""


class WriteFlag:
    """Tells the engine that a trainer has written the weights in a worker's own process.

    A worker can only answer calls, and a call for each new request would stall the steps. So they
    share a few bytes of memory. One worker on the engine's host is enough, since a trainer writes
    to every rank.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory, self._last_seen = memory, memory[:]

    @classmethod
    @contextmanager
    def create(cls) -> Iterator[tuple["WriteFlag", str]]:
        """Yield the engine's end, and a path that the workers can open until the block ends."""
        with NamedTemporaryFile(prefix="kvscrub-") as file:
            file.truncate(_FLAG_BYTES)
            yield cls(mmap.mmap(file.fileno(), _FLAG_BYTES)), file.name

    @classmethod
    def open(cls, path: str) -> "WriteFlag":
        with open(path, "r+b") as file:
            return cls(mmap.mmap(file.fileno(), _FLAG_BYTES))

    def note_write(self, adapter_id: int | None) -> None:
        """An engine in another process makes every call that loads an adapter, so it knows."""
        if adapter_id is None:
            self._memory[:] = os.urandom(_FLAG_BYTES)

    def has_changed(self) -> bool:
        """Whether a worker has noted a write since the last call."""
        before, self._last_seen = self._last_seen, self._memory[:]
        return self._last_seen != before
