"""Finding and replacing the logits that a sampler cannot use."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import torch

ComputeLogits: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
CheckedLogits: TypeAlias = tuple[torch.Tensor, memoryview]
"""Logits whose NaNs are replaced, and their flags, as from `replace_and_flag_nans`."""


class LogitsGraphs(Protocol):
    most_rows: int
    num_bytes: int
    """Of the device's memory."""

    def replay(self, hidden_states: torch.Tensor) -> CheckedLogits | None:
        """Return None if no graph takes this tensor. The next call overwrites the logits."""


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

    def replace_and_flag_nans(self, logits: torch.Tensor) -> memoryview:
        """Also return one flag on the host for each row, which is set if the row had a NaN.

        Read the flags after the device has run this call, and before 64 more calls.
        """
        return self._replace(logits).any(-1).to("cpu", non_blocking=True).numpy().data

    def capture(
        self, compute_logits: ComputeLogits, hidden_states: torch.Tensor, reserved_bytes: int = 0
    ) -> LogitsGraphs | None:
        """Capture `compute_logits` and the check in graphs. Return None if that cannot be done.

        They keep `hidden_states` as their input, and take at most as many rows as it has. The
        logits must be 16- or 32-bit floats, with no gaps inside a row. `reserved_bytes` of the
        device's free memory belong to the caller.
        """
        return None

    # Ray's older executor samples outside inference mode, where the logits cannot be changed.
    @torch.inference_mode()
    def _replace(self, logits: torch.Tensor) -> torch.Tensor:
        is_nan = ~(logits < torch.inf)
        logits.masked_fill_(is_nan, 0)
        return is_nan
