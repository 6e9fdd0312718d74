"""What a worker says of the slots in host memory that it was told to zero."""

from typing import NamedTuple


class ZeroingProgress(NamedTuple):
    batches_left: int
    """A worker zeroes the batches in order, so these are the newest."""
    out_of_reach: set[int]
    """The connectors whose bytes it has had to leave, by their places in `with_members`."""
