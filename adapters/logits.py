"""Finding and replacing the logits that a sampler cannot use."""

import torch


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

    def _replace(self, logits: torch.Tensor) -> torch.Tensor:
        is_nan = ~(logits < torch.inf)
        logits.masked_fill_(is_nan, 0)
        return is_nan
