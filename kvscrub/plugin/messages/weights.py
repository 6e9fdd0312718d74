"""What a worker tells the engine about its weights."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
    share a file of a few bytes. One worker on the engine's host is enough, since a trainer writes
    to every rank.
    """

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self._file)
        self._last_seen = b""

    @classmethod
    @contextmanager
    def create(cls) -> Iterator[tuple["WriteFlag", str]]:
        """Yield the engine's end, and a path that the workers can open until the block ends."""
        with NamedTemporaryFile(prefix="kvscrub-") as file:
            yield cls(file.name), file.name

    def note_write(self, adapter_id: int | None) -> None:
        """Change the flag, unless only an adapter was loaded. The engine has asked for that."""
        if adapter_id is None:
            # On a network file system, another host loses the file when the engine deletes it.
            with suppress(OSError):
                os.pwrite(self._file, os.urandom(_FLAG_BYTES), 0)

    def has_changed(self) -> bool:
        """Whether a worker has noted a write since the last call."""
        before, self._last_seen = self._last_seen, os.pread(self._file, _FLAG_BYTES, 0)
        return self._last_seen != before
