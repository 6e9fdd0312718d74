"""Finding and replacing the logits that a sampler cannot use."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

RowFlags: TypeAlias = npt.NDArray[np.bool_]
"""One flag on the host for each row. Read it only when the device has run the call that gave it."""


class LogitsGuard:
    """Sets every NaN in `[rows, vocabulary]` logits to zero, in place, and never waits.

    `+inf` counts as NaN, because softmax makes it one. `-inf` is an ordinary logit.
    This version uses only operators that vllm-ascend's samplers for the 310P use too.
    """

    def __init__(self, device: torch.device) -> None:
        """A subclass compiles here whatever its calls need."""

    def replace_nans(self, logits: torch.Tensor) -> None:
        """A CUDA graph can capture this."""
        self._replace(logits)

    def replace_and_flag_nans(self, logits: torch.Tensor) -> RowFlags:
        """Also flag the rows that had a NaN. The flags last for the next 63 calls."""
        return self._replace(logits).any(-1).to("cpu", non_blocking=True).numpy()

    def _replace(self, logits: torch.Tensor) -> torch.Tensor:
        is_nan = ~(logits < torch.inf)
        logits.masked_fill_(is_nan, 0)
        return is_nan
