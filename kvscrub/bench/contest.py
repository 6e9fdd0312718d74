"""One piece of work, done by kvscrub and by its peers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypedDict

import torch

from kvscrub.adapters.errors import KVScrubError
from kvscrub.bench.timing import Contender, Timing, time_in_turns

KVSCRUB = "kvscrub"


class WrongBytesError(KVScrubError, RuntimeError):
    pass


class Contest(TypedDict):
    work: str
    case: str
    bytes: int
    """What one call has to write or read. For set-up, the device memory that a zeroer takes."""
    timings: dict[str, Timing]
    not_run: dict[str, str]
    """The reason for each contender that has no timing."""


@dataclass(frozen=True)
class Bench:
    device: torch.device
    backend: str
    memory: int
    """The bytes that its tensors may take at one time."""
    calls: int

    def hold(
        self,
        work: str,
        case: str,
        num_bytes: int,
        contenders: Mapping[str, Contender],
        not_run: Mapping[str, str] | None = None,
        in_turns: Collection[str] | None = None,
    ) -> Contest:
        """Those that are not `in_turns` are timed alone, afterwards.

        A long loop empties the processor's caches, which slows a short call that follows it.
        """
        together = [name for name in contenders if in_turns is None or name in in_turns]
        timings: dict[str, Timing] = {}
        for names in [together, *([name] for name in contenders if name not in together)]:
            heat = {name: contenders[name] for name in names}
            timings |= time_in_turns(heat, self.device, self.calls, num_bytes)
        return Contest(
            work=work, case=case, bytes=num_bytes, timings=timings, not_run=dict(not_run or {})
        )

    def give_memory_back(self) -> None:
        """Else torch keeps each freed cache beside the next, whose tensors have other sizes."""
        getattr(torch.get_device_module(self.device), "empty_cache", int)()


def too_large(work: str, case: str) -> Contest:
    reason = "it needs a larger --memory-gib"
    return Contest(work=work, case=case, bytes=0, timings={}, not_run={KVSCRUB: reason})


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
