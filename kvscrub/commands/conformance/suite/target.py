"""What a test of the suite runs on."""

from dataclasses import dataclass

import kvscrub
from kvscrub.commands.conformance.suite.arena import Arena


@dataclass
class Target:
    """A back end on a device."""

    backend: str
    device: str

    def arena(self, size):
        return Arena(size, self.device)

    def zeroer(self, caches, num_blocks):
        return kvscrub.create_zeroer(caches, num_blocks, backend=self.backend)
