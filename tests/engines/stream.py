"""A compute stream for the CPU, on which a clear runs both as early and as late as it could."""

from collections import Counter

import torch

from kvscrub.integration.zeroer import RunnerZeroer


class Stream:
    """Each clear writes at once, and again when the host waits for an event or for the device."""

    def __init__(self, patches):
        self.copied_into = set()
        """The blocks that copies fill later on this stream. The second write leaves them."""
        self.waits_for_events = 0
        self._queue = []
        self._zero = zero = RunnerZeroer._zero

        def zero_now_and_later(zeroer, block_ids, count):
            zero(zeroer, block_ids, count)
            self._queue.append((zeroer, set(block_ids) - self.copied_into))

        patches.setattr(RunnerZeroer, "_zero", zero_now_and_later)
        patches.setattr(torch.cpu, "Event", lambda: _Event(self))
        patches.setattr(torch.cpu, "synchronize", lambda device=None: self.run())

    def __len__(self):
        return len(self._queue)

    def run(self, up_to=None):
        for zeroer, block_ids in self._queue[:up_to]:
            self._zero(zeroer, sorted(block_ids), Counter())
        del self._queue[:up_to]


class _Event:
    def __init__(self, stream):
        self._stream = stream

    def record(self, stream=None):
        self._position = len(self._stream)

    def synchronize(self):
        self._stream.waits_for_events += 1
        self._stream.run(self._position)
