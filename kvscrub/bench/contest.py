"""One piece of work, done by kvscrub and by its peers."""

from collections.abc import Mapping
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
    ) -> Contest:
        timings = time_in_turns(contenders, self.device, self.calls, num_bytes)
        return Contest(
            work=work, case=case, bytes=num_bytes, timings=timings, not_run=dict(not_run or {})
        )


def too_large(work: str, case: str) -> Contest:
    reason = "it needs a larger --memory-gib"
    return Contest(work=work, case=case, bytes=0, timings={}, not_run={KVSCRUB: reason})


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
