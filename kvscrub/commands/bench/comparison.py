"""One piece of work, done by kvscrub and by its peers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypedDict

import torch

from kvscrub.adapters.errors import KVScrubError
from kvscrub.commands.bench.timing import CallFactory, Timing, time_alternately

KVSCRUB = "kvscrub"


class WrongBytesError(KVScrubError, RuntimeError):
    pass


class Comparison(TypedDict):
    work: str
    case: str
    bytes: int
    """What one call has to write or read. For set-up, the device memory that a zeroer takes."""
    timings: dict[str, Timing]
    not_run: dict[str, str]
    """The reason for each implementation that has no timing."""


@dataclass(frozen=True)
class Bench:
    device: torch.device
    backend: str
    memory: int
    """The bytes that its tensors may take at one time."""
    calls: int

    def compare(
        self,
        work: str,
        case: str,
        num_bytes: int,
        implementations: Mapping[str, CallFactory],
        not_run: Mapping[str, str] | None = None,
        alternating: Collection[str] | None = None,
    ) -> Comparison:
        """Time each implementation of one piece of work.

        Those named in `alternating`, by default all, take turns. The others are timed alone
        afterwards, because a long loop empties the processor's caches, which slows a short call
        that follows it.
        """
        together = [name for name in implementations if alternating is None or name in alternating]
        timings: dict[str, Timing] = {}
        for names in [together, *([name] for name in implementations if name not in together)]:
            chosen = {name: implementations[name] for name in names}
            timings |= time_alternately(chosen, self.device, self.calls, num_bytes)
        return Comparison(
            work=work, case=case, bytes=num_bytes, timings=timings, not_run=dict(not_run or {})
        )

    def release_cached_memory(self) -> None:
        """Empty torch's allocator, which cannot reuse a cache's memory for one of other sizes."""
        getattr(torch.get_device_module(self.device), "empty_cache", int)()


def too_large(work: str, case: str) -> Comparison:
    reason = "it needs a larger --memory-gib"
    return Comparison(work=work, case=case, bytes=0, timings={}, not_run={KVSCRUB: reason})


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
