"""Stops the scheduler from padding a prompt with drafts that a recurrent layer cannot take back.

From 0.25, if one token of a prompt is left to compute, the scheduler adds placeholder drafts, so
that the batch keeps the shape of a decode graph. A recurrent layer that takes this row for a
prefill keeps the state after the placeholders, and every later token is wrong. Before 0.30 it does
so for any such row, and from then on only for a prompt of one token, which has no state yet.

The scheduler pads only while it has no table of draft counts by batch size. So we give it a table
in which every count is the usual one.
"""

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.features import mamba_decodes_padded_prompts
from kvscrub.plugin.compat.protocols import Request, Scheduler

_TABLE = probes.DRAFTS_BY_BATCH_SIZE


def is_needed(scheduler: Scheduler) -> bool:
    return bool(
        scheduler.num_spec_tokens
        and _TABLE.exists_on(scheduler)
        and _TABLE.read(scheduler) is None
        and require(scheduler, "kv_cache_config.has_mamba_layers")
    )


class PromptPadding:
    """Leaves padding on where it is sound, because a decode node pads nearly every request."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        num_batch_sizes = require(scheduler, "max_num_running_reqs") + 1
        self._usual_drafts = [scheduler.num_spec_tokens] * num_batch_sizes
        self._is_ever_sound = mamba_decodes_padded_prompts()
        self._one_token_prompts: list[Request] = []

    def note_request(self, request: Request) -> None:
        if request.num_tokens == 1:
            self._one_token_prompts.append(request)

    def turn_on_or_off(self) -> None:
        """Call this before each step. Until its first token, a prompt can be admitted again."""
        if self._one_token_prompts:
            self._one_token_prompts = [
                request
                for request in self._one_token_prompts
                if request.num_tokens == 1 and not request.is_finished()
            ]
        may_pad = self._is_ever_sound and not self._one_token_prompts
        setattr(self._scheduler, _TABLE.name, None if may_pad else self._usual_drafts)
