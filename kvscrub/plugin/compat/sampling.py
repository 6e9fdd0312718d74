"""Where the V1 and V2 model runners compute logits and sample from them."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Protocol, TypeAlias

import torch

from kvscrub.adapters.logits import CheckedLogits
from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.runner import adapter_for, is_v2
from kvscrub.plugin.patching import call_after, replaced

RowOffsets: TypeAlias = Sequence[int] | torch.Tensor | None
"""The first row of each request's logits, then the number of rows. None if each has one row.

Requests are in the order of the output's `req_ids`. A tensor is on the host, and is filled
by the time that the step's tokens are.
"""
Check: TypeAlias = Callable[[torch.Tensor], memoryview]
Replay: TypeAlias = Callable[[torch.Tensor], CheckedLogits | None]
"""Computes and checks the logits of some hidden states, or returns None if it cannot."""
Report: TypeAlias = Callable[[object, memoryview, RowOffsets], None]
_SampleTokens: TypeAlias = Callable[[object], object]


class _V2InputBatch(Protocol):
    num_reqs: int
    cu_num_logits: torch.Tensor
    cu_num_logits_np: Sequence[int]


def reason_logits_cannot_be_checked(runner: ModelRunner) -> str | None:
    if probes.BATCH_SHARDER.read(runner) is not None:
        return "with batch-sharded sampling, the rank that answers sees only some of the logits"
    if is_v2(runner) and probes.FUSED_LM_HEAD.read(require(runner, "model_state")) is not None:
        return "with --monokernel, this model samples inside its LM head and returns no logits"
    if probes.IS_DIFFUSION.read(require(runner, "model_config")):
        return "a diffusion model does not sample one token after another"
    return adapter_for(runner).reason_logits_cannot_be_checked() if samples_tokens(runner) else None


def samples_tokens(runner: ModelRunner) -> bool:
    """False for a pooling model, and for a pipeline stage that never sees the logits.

    Only the last stage does, except that under `external_launcher` it broadcasts them to all.
    """
    from vllm.distributed import get_pp_group

    has_logits = get_pp_group().is_last_rank or bool(probes.BROADCAST_PP_OUTPUT.read(runner))
    return has_logits and not require(runner, "is_pooling_model")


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


# The rest runs in every step, where each Python call shows in a small model's speed. So these
# hooks do not go through `patching.wrap`. They keep the runner alive until `hooks` is closed.


def check_logits(
    runner: ModelRunner, check: Check, replay: Replay | None, report: Report, hooks: ExitStack
) -> None:
    """In each step, call `check(logits)` before a grammar or a sampler sees the logits.

    Then call `report(output, flags, row_offsets)` with its result and that of `sample_tokens`.
    The V2 runner first tries `replay`, in place of both `compute_logits` and `check`.
    """
    require(runner, "execute_model_state")
    wrapper = (
        _v2_sample_tokens(runner, check, replay, report, hooks)
        if is_v2(runner)
        else _v1_sample_tokens(runner, check, report)
    )
    hooks.enter_context(replaced(runner, "sample_tokens", wrapper))


def _v1_sample_tokens(runner: ModelRunner, check: Check, report: Report) -> _SampleTokens:
    sample_tokens: _SampleTokens = require(runner, "sample_tokens")
    members = vars(runner)

    def check_then_sample(grammar_output: object) -> object:
        if (state := members["execute_model_state"]) is None:
            return sample_tokens(grammar_output)
        drafts, offsets = state.spec_decode_metadata, None
        if drafts is not None:
            offsets = [0, *itertools.accumulate(1 + count for count in drafts.num_draft_tokens)]
        flags = check(state.logits)
        output = sample_tokens(grammar_output)
        report(output, flags, offsets)
        return output

    return check_then_sample


def _v2_sample_tokens(
    runner: ModelRunner, check: Check, replay: Replay | None, report: Report, hooks: ExitStack
) -> _SampleTokens:
    """V2 computes the logits inside `sample_tokens`. Any that it computes later are a prompt's."""
    sample_tokens: _SampleTokens = require(runner, "sample_tokens")
    members = vars(runner)
    awaits_logits, flags = False, memoryview(b"")

    def check_result_of(owner: object, method: str) -> None:
        compute: Callable[..., torch.Tensor] = require(owner, method)

        def compute_then_check(*args: torch.Tensor, **kwargs: object) -> torch.Tensor:
            nonlocal awaits_logits, flags
            can_replay = awaits_logits and len(args) == 1 and not kwargs
            if replay and can_replay and (checked := replay(*args)):
                awaits_logits, (logits, flags) = False, checked
                return logits
            logits = compute(*args, **kwargs)
            if awaits_logits:
                awaits_logits, flags = False, check(logits)
            return logits

        hooks.enter_context(replaced(owner, method, compute_then_check))

    def sample_checked_logits(grammar_output: object) -> object:
        nonlocal awaits_logits
        if (state := members["execute_model_state"]) is None:
            return sample_tokens(grammar_output)
        has_drafts = state.input_batch.num_draft_tokens
        offsets = _v2_row_offsets(runner, state.input_batch) if has_drafts or has_pcp else None
        awaits_logits = True
        output = sample_tokens(grammar_output)
        if awaits_logits:
            raise MissingHookError("call of compute_logits in GPUModelRunner.sample_tokens")
        report(output, flags, offsets)
        return output

    has_pcp = probes.PCP_MANAGER.read(runner) is not None
    check_result_of(require(runner, "model"), "compute_logits")
    if has_own_way_to_logits(model_state := require(runner, "model_state")):
        check_result_of(model_state, probes.COMPUTE_SAMPLE_LOGITS.name)
    return sample_checked_logits


def has_own_way_to_logits(model_state: object) -> bool:
    """Whether its class overrides the method that otherwise calls the model's `compute_logits`."""
    name = probes.COMPUTE_SAMPLE_LOGITS.name
    return sum(name in vars(cls) for cls in type(model_state).__mro__) > 1


def _v2_row_offsets(runner: ModelRunner, batch: _V2InputBatch) -> RowOffsets:
    if (prefill_context := probes.PCP_MANAGER.read(runner)) is not None:
        # With prefill context parallelism, the runner samples for all ranks' parts of the batch.
        batch = require(prefill_context, "_global_batch")
    end = batch.num_reqs + 1
    if probes.ADAPTIVE_VERIFICATION.read(runner) is not None:
        # Only the device knows how many of its drafts each request verifies.
        return batch.cu_num_logits[:end].to("cpu", non_blocking=True, copy=True)
    return list(batch.cu_num_logits_np[:end])
