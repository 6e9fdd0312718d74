"""Host memory for a connector on the CPU, with the worst timing that its protocol allows.

A store reads its pages only when something waits for it, or after many steps. A load writes at
once.
"""

from collections import Counter
from contextlib import nullcontext

import torch

from tests.engines.marking_model import LiveByteError

_STEPS_FOR_A_STORE = 30


class HostMemory:
    def __init__(self):
        self.counts = Counter()
        self.loading = nullcontext
        """Takes a load's block ids, and gives a context manager to enter around its writes."""
        self.is_hurried = False
        """While set, a store ends the first time that it is asked about."""
        self.is_discarding = False
        """While set, a store may read anything, because nothing will use what it saves."""
        self.is_writing_nothing = False
        """While set, a load leaves its blocks as they are, and still succeeds."""
        self.saved = {}
        """By a key of the connector's choice: a page, or a list of a block's pages."""

    def load(self, block_ids, pages):
        with self.loading(block_ids), torch.inference_mode():
            for key, page in () if self.is_writing_nothing else pages:
                page.copy_(self.saved[key])
        self.counts["loads"] += 1

    def save(self, pages):
        self.saved |= {key: page.clone() for key, page in pages}
        self.counts["stores"] += 1

    @torch.inference_mode()
    def damage(self):
        """Turn all that is saved into NaN."""
        for saved in self.saved.values():
            for page in saved if isinstance(saved, list) else [saved]:
                page.view(torch.uint8).fill_(0xFF)

    def __contains__(self, key):
        return key in self.saved


class Store:
    """Has the methods of the event that a real copy would record."""

    def __init__(self, memory, pages):
        """`pages` lists pairs of a key in host memory and a view of the cache."""
        self._memory, self._pages, self._polls = memory, pages, 0

    def query(self):
        self._polls += 1
        if self._polls > _STEPS_FOR_A_STORE or self._memory.is_hurried:
            self.synchronize()
        return not self._pages

    def synchronize(self):
        if self._pages:
            if not (self._memory.is_discarding or all(p.any() for _, p in self._pages)):
                raise LiveByteError("a store read a page that was cleared")
            self._memory.save(self._pages)
            self._pages = []
