"""A worker's half of `KVSCRUB_ON_NAN`: checking logits, and searching blocks for the NaN."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import partial

import torch

from kvscrub.adapters.logits import LogitsGuard, RowFlags
from kvscrub.adapters.selection import backend_for
from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import sampling
from kvscrub.plugin.compat.protocols import ModelRunnerOutput, WorkerWrapperBase
from kvscrub.plugin.compat.runner import is_v2
from kvscrub.plugin.compat.v1_requests import V1Rewinder
from kvscrub.plugin.compat.worker import allow_late_compilation
from kvscrub.plugin.messages.nan import Layer, NanScan, Outcome
from kvscrub.plugin.patching import call_after
from kvscrub.plugin.worker.audit import find_non_finite_by_layer
from kvscrub.plugin.worker.cache_access import require_zeroer, synchronized
from kvscrub.plugin.worker.state import STATE, WorkerState

_NULL_BLOCK = 0


def guard_logits(state: WorkerState, runner: ModelRunner) -> None:
    """Replace NaN logits before they are sampled, and name their requests in the step's output.

    Call this before vLLM's warm-up, which captures a draft model's logits in CUDA graphs.
    """
    if reason := sampling.reason_logits_cannot_be_checked(runner):
        # With this setting, the engine stops start-up for any limit.
        state.limits.append(reason)
        return
    if not is_v2(runner) and not require(runner, "is_pooling_model"):
        state.rewinder = V1Rewinder(runner)
    if sampling.samples_tokens(runner):
        backend = backend_for(runner.device, state.settings.backend)
        guard = backend.load_logits_guard()(runner.device)
        _report_nan_rows(runner, guard)
        # A NaN in the drafter's probabilities would make the rejection sampler pick any token.
        sampling.call_on_draft_logits(runner, guard.replace_nans)


def _report_nan_rows(runner: ModelRunner, guard: LogitsGuard) -> None:
    from vllm.v1.outputs import AsyncModelRunnerOutput

    checked: list[tuple[RowFlags, sampling.RowOffsets]] = []

    def check(logits: torch.Tensor, offsets: sampling.RowOffsets) -> None:
        checked[:] = [(guard.replace_and_flag_nans(logits), offsets)]

    def report(output: ModelRunnerOutput) -> None:
        if not checked:
            return
        # The flags were queued before the tokens, so waiting for those is enough.
        if isinstance(output, AsyncModelRunnerOutput):
            call_after(output, "get_output", partial(_name_flagged_requests, *checked.pop()))
        else:
            _name_flagged_requests(*checked.pop(), output)

    sampling.call_before_sampling(runner, check)
    call_after(runner, "sample_tokens", report)


def _name_flagged_requests(
    flags: RowFlags, offsets: sampling.RowOffsets, output: ModelRunnerOutput
) -> None:
    """Give each a count of 1 in `num_nans_in_logits`. vLLM's own count finds none any more."""
    if 1 not in flags.tobytes():
        return
    indices = flags.nonzero()[0].tolist()
    if offsets is not None:
        first_rows = list(map(int, offsets))
        indices = [bisect_right(first_rows, row) - 1 for row in indices]
    # Rows after the last request's are padding.
    output.num_nans_in_logits = {output.req_ids[i]: 1 for i in indices if i < len(output.req_ids)}


def find_nans(wrapper: WorkerWrapperBase, blocks_by_group: Mapping[int, list[int]]) -> NanScan:
    """Search these blocks, then zero the null block, where a NaN would reach other requests."""
    from vllm.distributed import get_pp_group

    with torch.inference_mode():
        zeroer = require_zeroer(wrapper)
        if zeroer is None:
            return NanScan({}, is_complete=True)
        with synchronized(wrapper), allow_late_compilation():
            found, unread = find_non_finite_by_layer(wrapper, zeroer, blocks_by_group)
            zeroer.zero_after_nan([_NULL_BLOCK])

    names = wrapper.worker.model_runner.compilation_config.static_forward_context
    first_layers: dict[int, Layer] = {}
    for position, name in enumerate(names):
        layer = Layer(get_pp_group().rank_in_group, position, wrapper.global_rank, name)
        for block_id in found.get(name, ()):
            first_layers.setdefault(block_id, layer)
    return NanScan(first_layers, is_complete=not unread)


def undo_steps(wrapper: WorkerWrapperBase, steps_by_request: Mapping[str, int]) -> None:
    if rewinder := STATE.get(wrapper).rewinder:
        rewinder.undo_on_resume(steps_by_request)


def count_nan_requests(wrapper: WorkerWrapperBase, outcomes: list[Outcome]) -> None:
    STATE.get(wrapper).nan_requests.update(outcomes)
