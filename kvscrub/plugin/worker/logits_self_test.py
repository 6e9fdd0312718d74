"""Proves at start-up, on the real device, that the check of the logits does what it should.

It draws no random numbers, which would change the tokens that a seeded engine samples later.
"""

import torch

from kvscrub.adapters.logits import ComputeLogits, LogitsGraphs, LogitsGuard


@torch.inference_mode()
def find_wrong_check(
    guard: LogitsGuard, device: torch.device, dtype: torch.dtype, vocabulary: int
) -> str | None:
    """Check a sound row, and rows with one NaN, `-inf` and `+inf`. Say what was wrong, if any."""
    logits = torch.ones(4, vocabulary, dtype=dtype, device="cpu")
    logits[1, -1], logits[2, 0], logits[3, 0] = torch.nan, -torch.inf, torch.inf
    expected = logits.clone()
    expected[1, -1] = expected[3, 0] = 0

    of_target, of_drafter = logits.to(device, copy=True), logits.to(device, copy=True)
    flags = guard.replace_and_flag_nans(of_target)
    guard.replace_nans(of_drafter)
    torch.get_device_module(device).synchronize(device)
    if list(map(bool, flags)) != [False, True, False, True]:
        return f"it did not flag exactly the rows of {dtype} logits with NaN or +inf"
    if not (of_target.cpu().equal(expected) and of_drafter.cpu().equal(expected)):
        return f"it did not replace exactly the NaN and +inf in {dtype} logits"
    return None


def find_wrong_replay(
    graphs: LogitsGraphs, compute_logits: ComputeLogits, hidden_states: torch.Tensor
) -> str | None:
    """Replay a step with a NaN in its last row. Say what was wrong, or return None."""
    hidden_states = torch.ones_like(hidden_states[: min(2, graphs.most_rows)])
    hidden_states[-1:] = torch.nan
    # The weights may not be loaded yet, so the other row can have a NaN too.
    expected = (~(compute_logits(hidden_states) < torch.inf)).any(-1).tolist()
    if (checked := graphs.replay(hidden_states)) is None:
        return "they did not take a step"
    logits, flags = checked
    # Reading the logits waits for the device, so it comes before the flags are read.
    if not (logits < torch.inf).all() or list(map(bool, flags)) != expected:
        return "they did not flag and replace exactly the rows with a NaN"
    return None
