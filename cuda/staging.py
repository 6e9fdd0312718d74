"""Pinned memory through which a long list of ids reaches the device.

A kernel fetches the ids from there, because torch's own copy costs more host time than all the
rest of a call. The kernel then writes the call's sequence number into the slot, so that the host
can see, without an event, that it may use the slot again.
"""

import functools
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.cuda.kernels import INTERPRETED

MAX_IDS = 16_384
# An engine's host runs a step or two ahead of its device, with up to two calls a step.
_SLOTS = 8
_SEQUENCE_NUMBERS = 1 << 31

lock = threading.Lock()
"""To be held from `stage` until the kernels that read those ids are queued."""


@dataclass(slots=True)
class Slot:
    words: memoryview
    """The sequence number that the device last acknowledged, then the ids."""
    address: int
    sequence: int = 0
    """What the first word holds once the device has fetched the ids."""


def stage(ids: PackedIds) -> Slot | None:
    """Copy the ids into the next slot. None if they do not fit, or the slot is still in use."""
    slot = next(ring())
    if len(ids) > MAX_IDS or slot.words[0] != slot.sequence:
        return None
    slot.sequence = (slot.sequence + 1) % _SEQUENCE_NUMBERS
    slot.words[1 : 1 + len(ids)] = ids
    return slot


@functools.cache
def ring() -> Iterator[Slot]:
    """Cycle through the slots. They are never freed: torch cannot know that a kernel reads them."""
    shape = _SLOTS, 1 + MAX_IDS
    memory = torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=not INTERPRETED)
    return itertools.cycle([Slot(row.numpy().view("I").data, row.data_ptr()) for row in memory])
