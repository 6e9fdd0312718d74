"""Where the V1 and V2 model runners compute logits and sample from them."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

import torch

from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.runner import adapter_for, is_v2
from kvscrub.plugin.patching import call_after, call_before, wrap

R = TypeVar("R")

RowOffsets: TypeAlias = Sequence[int] | torch.Tensor | None
"""The first row of each request's logits, then the number of rows. None if each has one row.

A tensor is on the host, and is filled by the time that the step's tokens are.
"""
LogitsCallback: TypeAlias = Callable[[torch.Tensor, RowOffsets], None]


class _V2InputBatch(Protocol):
    num_reqs: int
    cu_num_logits: torch.Tensor
    cu_num_logits_np: Sequence[int]


def reason_logits_cannot_be_checked(runner: ModelRunner) -> str | None:
    if probes.BATCH_SHARDER.read(runner) is not None:
        return "with batch-sharded sampling, the rank that answers sees only some of the logits"
    if probes.IS_DIFFUSION.read(require(runner, "model_config")):
        return "a diffusion model does not sample one token after another"
    return adapter_for(runner).reason_logits_cannot_be_checked() if samples_tokens(runner) else None


def samples_tokens(runner: ModelRunner) -> bool:
    """False for a pooling model, and for every pipeline stage but the last."""
    from vllm.distributed import get_pp_group

    return get_pp_group().is_last_rank and not require(runner, "is_pooling_model")


def call_before_sampling(runner: ModelRunner, callback: LogitsCallback) -> None:
    """In each step, call `callback(logits, row_offsets)` before a grammar or sampler sees them.

    Requests are in the order of the `req_ids` of the step's output.
    """
    (_call_before_v2_samples if is_v2(runner) else _call_before_v1_samples)(runner, callback)


def call_on_draft_logits(runner: ModelRunner, callback: Callable[[torch.Tensor], None]) -> None:
    """Call `callback(logits)` on a draft model's logits. A CUDA graph may capture the call."""

    def on_result(logits: object) -> None:
        # Medusa gives a list, and takes only its argmax.
        if isinstance(logits, torch.Tensor):
            callback(logits)

    drafter = probes.V2_DRAFTER.read(runner) or probes.V1_DRAFTER.read(runner)
    model = probes.DRAFT_MODEL.read(drafter)
    if probes.COMPUTE_LOGITS.exists_on(model):
        call_after(model, probes.COMPUTE_LOGITS.name, on_result)


def _call_before_v1_samples(runner: ModelRunner, callback: LogitsCallback) -> None:
    require(runner, "execute_model_state")
    weak_runner = weakref.proxy(runner)

    def on_sample_tokens(grammar_output: object) -> None:
        if (state := weak_runner.execute_model_state) is not None:
            drafts, offsets = state.spec_decode_metadata, None
            if drafts is not None:
                offsets = [0, *itertools.accumulate(1 + n for n in drafts.num_draft_tokens)]
            callback(state.logits, offsets)

    call_before(runner, "sample_tokens", on_sample_tokens)


def _call_before_v2_samples(runner: ModelRunner, callback: LogitsCallback) -> None:
    """V2 computes the logits inside `sample`. Other calls of `compute_logits` are for prompts."""
    splits_rows_on_device = probes.ADAPTIVE_VERIFICATION.read(runner) is not None
    awaiting_logits: list[_V2InputBatch] = []

    def sample_checked_logits(
        sample: Callable[[torch.Tensor, _V2InputBatch, object], R],
        hidden_states: torch.Tensor,
        input_batch: _V2InputBatch,
        grammar_output: object,
    ) -> R:
        awaiting_logits[:] = [input_batch]
        result = sample(hidden_states, input_batch, grammar_output)
        if awaiting_logits:
            raise MissingHookError("call of the model's compute_logits in GPUModelRunner.sample")
        return result

    def on_logits(logits: torch.Tensor) -> None:
        if not awaiting_logits:
            return
        batch, offsets = awaiting_logits.pop(), None
        end = batch.num_reqs + 1
        if splits_rows_on_device:
            offsets = batch.cu_num_logits[:end].to("cpu", non_blocking=True, copy=True)
        elif logits.shape[0] != batch.num_reqs:
            offsets = torch.tensor(batch.cu_num_logits_np[:end], device="cpu")
        callback(logits, offsets)

    wrap(runner, "sample", sample_checked_logits)
    call_after(require(runner, "model"), "compute_logits", on_logits)
    # Some models' states get the logits in another way. vllm-ascend does not ask the state.
    if probes.COMPUTE_SAMPLE_LOGITS.exists_on(model_state := require(runner, "model_state")):
        call_after(model_state, probes.COMPUTE_SAMPLE_LOGITS.name, on_logits)
