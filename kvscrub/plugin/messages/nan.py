"""What the engine, its workers and the front end tell each other about a NaN."""

from enum import Enum
from typing import NamedTuple

NAN_ERROR = "kvscrub: the model's output for this request was NaN"
"""The `stop_reason` of a request that kvscrub has ended. The front end knows it by this."""


class Outcome(Enum):
    RECOVERED = "recovered"
    """The request was recomputed, and went on."""
    FAILED = "failed"
    """The request ended with an error, because the NaN came back or its cache was corrupt."""
    ABORTED = "aborted"
    """The request ended with an error at its first NaN, because of `KVSCRUB_ON_NAN=abort`."""
    CANCELLED = "cancelled"
    """Something else, such as its client, ended the request while it was being recomputed."""


class Layer(NamedTuple):
    """Sorts in the order in which the model computes."""

    stage: int
    """The pipeline stage."""
    position: int
    """The layer's place among those of its stage."""
    rank: int
    name: str


class NanScan(NamedTuple):
    """One worker's answer to the engine."""

    first_layers: dict[int, Layer]
    """For each block that holds a NaN or an infinity, the first layer that does."""
    is_complete: bool
    """False if some layer holds no plain floats, and so could not be searched."""
