"""What the engine, its workers and the front end tell each other about checksums."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

CORRUPTION_ERROR = "kvscrub: the KV cache of this request was corrupt"
"""The `stop_reason` of a request that kvscrub has ended. The front end knows it by this."""

When: TypeAlias = Literal["hit", "load", "scrub", "finish"]
"""The occasion on which a block is compared with its checksum."""

Checksums: TypeAlias = npt.NDArray[np.int64]


class GroupCoverage(NamedTuple):
    """What one worker reads of one cache group."""

    has_checksums: bool
    """Whether it has a layer whose bytes do not change once they are final."""
    is_searched: bool
    """Whether it has an attention layer in which the read finds a NaN or an infinity."""
    seconds_per_block: float
    """The device's time for one block of a long read, as measured at start-up."""


class Coverage(NamedTuple):
    """What one worker can read of its cache."""

    rank: int
    groups: dict[int, GroupCoverage]
    """Those of which it reads anything."""
    is_quick: bool
    """Whether its back end is quick enough to read blocks after every step."""
    description: str
    """For status. It says which layers have checksums, such as `32 of 33 layers`."""
    fault: str | None = None
    """Why it cannot read blocks, such as a failed self-test."""


class Readings(NamedTuple):
    """One worker's answer, with an item for each block in the order in which they were asked."""

    checksums: Checksums
    """0 for a block of zeros, and for a cache group of which this worker reads nothing."""
    non_finite: npt.NDArray[np.bool_]
    num_losses: int
    """How often the whole cache has lost its contents: by sleep, a reset, or new tensors."""
    num_layouts: int
    """How often the layers have been bound to new tensors, which can give other checksums."""
