"""Keeps a NaN in a drafter from changing a token that is sampled.

vLLM's V2 runner verifies a sampled draft against the logits that it was drawn from. If those are
NaN, it rejects the draft and then picks token 0, whatever the target model says. Many drafters,
such as DSpark and DFlash2, compute those logits in kernels of their own, so they are checked here,
where every drafter's are read.
"""

from collections.abc import Callable

import torch

from kvscrub.plugin.compat import sampling

_NO_DRAFT = -1
"""From 0.28, vLLM then samples from the target's logits alone. Earlier drafters all compute their
logits in a method that kvscrub wraps, so none of their drafts is withdrawn."""


def verify_sound_drafts(
    rejection_sample: Callable[..., object],
    target_logits: torch.Tensor,
    draft_logits: object,
    draft_sampled: torch.Tensor,
    cu_num_logits: torch.Tensor,
    pos: torch.Tensor,
    idx_mapping: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    expanded_local_pos: torch.Tensor,
    temperature: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> object:
    """Wraps `rejection_sample`, and withdraws each draft whose own logit is not finite.

    A NaN in the drafter's cache spreads to a whole row, so one logit stands for the row.
    """
    if draft_logits is not None:
        by_request = sampling.cached_draft_logits(draft_logits)
        tokens = draft_sampled.clamp(0, by_request.shape[-1] - 1)
        own_logits = by_request[expanded_idx_mapping, expanded_local_pos - 1, tokens]
        # A request's first token is no draft, and a greedy request's draft logits are never read.
        is_sampled = (expanded_local_pos > 0) & (temperature[expanded_idx_mapping] != 0)
        draft_sampled = draft_sampled.masked_fill(is_sampled & ~own_logits.isfinite(), _NO_DRAFT)
    return rejection_sample(
        target_logits,
        draft_logits,
        draft_sampled,
        cu_num_logits,
        pos,
        idx_mapping,
        expanded_idx_mapping,
        expanded_local_pos,
        temperature,
        *args,
        **kwargs,
    )
