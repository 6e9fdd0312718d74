"""A worker's half of `KVSCRUB_ON_NAN`: checking logits, and searching blocks for the NaN."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress, count
from typing import Protocol, cast

import numpy as np
import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.selection import backend_for
from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat import lm_head, sampling
from kvscrub.plugin.compat.protocols import ModelRunnerOutput, WorkerWrapperBase
from kvscrub.plugin.compat.runner import adapter_for, is_v2
from kvscrub.plugin.compat.v1_requests import V1Rewinder
from kvscrub.plugin.compat.worker import allow_late_compilation, answer_later
from kvscrub.plugin.messages.nan import Layer, NanScan, Outcome
from kvscrub.plugin.worker.attention_search import AttentionSearch
from kvscrub.plugin.worker.audit import find_non_finite_by_layer
from kvscrub.plugin.worker.cache_access import (
    check_can_clear,
    is_cache_available,
    require_zeroer,
    synchronized,
)
from kvscrub.plugin.worker.logits_replay import LogitsReplayer
from kvscrub.plugin.worker.state import STATE, WorkerState


class _PendingOutput(Protocol):
    """vLLM's `AsyncModelRunnerOutput`."""

    def get_output(self) -> ModelRunnerOutput: ...


def guard_logits(state: WorkerState, runner: ModelRunner) -> None:
    """Replace NaN logits before they are sampled, and name their requests in the step's output.

    Call this before vLLM's warm-up, which captures a draft model's logits in CUDA graphs.
    """
    never_arise = adapter_for(runner).reason_nans_never_arise()
    if reason := never_arise or sampling.reason_logits_cannot_be_checked(runner):
        # With this setting, the engine stops start-up for any limit.
        state.limits.append(reason)
        return
    if not is_v2(runner) and not require(runner, "is_pooling_model"):
        state.rewinder = V1Rewinder(runner)
    if sampling.samples_tokens(runner):
        backend = backend_for(runner.device, state.settings.backend)
        guard = backend.load_logits_guard()(runner.device)
        replay = None
        if head := lm_head.find_plain_lm_head(runner):
            replayer = state.logits_replayer = LogitsReplayer(head, guard)
            lm_head.call_after_capture(runner, replayer.capture, state.hooks)
            replay = replayer.replay
        sampling.check_logits(
            runner, guard.replace_and_flag_nans, replay, _create_report(), state.hooks
        )
        # A NaN in the drafter's probabilities would make the rejection sampler pick any token.
        sampling.call_on_draft_logits(runner, guard.replace_nans)


def _create_report() -> sampling.Report:
    from vllm.v1.outputs import ModelRunnerOutput as FinishedOutput

    def report(output: object, flags: memoryview, offsets: sampling.RowOffsets) -> None:
        if isinstance(output, FinishedOutput):
            _name_flagged_requests(cast(ModelRunnerOutput, output), flags, offsets)
        else:
            # The flags were queued before the tokens, so the wait for those is enough.
            get_pending = cast("Callable[[], _PendingOutput]", weakref.ref(output))
            vars(output)["get_output"] = partial(_get_output, get_pending, flags, offsets)

    return report


def _get_output(
    get_pending: Callable[[], _PendingOutput], flags: memoryview, offsets: sampling.RowOffsets
) -> ModelRunnerOutput:
    pending = get_pending()
    output = type(pending).get_output(pending)
    if 1 in flags.tobytes():
        _name_flagged_requests(output, flags, offsets)
    return output


def _name_flagged_requests(
    output: ModelRunnerOutput, flags: memoryview, offsets: sampling.RowOffsets
) -> None:
    """Give each a count of 1 in `num_nans_in_logits`. vLLM's own count finds none any more."""
    indices = list(compress(count(), flags))
    if not indices:
        return
    if offsets is not None:
        first_rows = list(map(int, offsets))
        indices = [bisect_right(first_rows, row) - 1 for row in indices]
    # Rows after the last request's are padding.
    output.num_nans_in_logits = {output.req_ids[i]: 1 for i in indices if i < len(output.req_ids)}


def find_nans(wrapper: WorkerWrapperBase, blocks_by_group: Mapping[int, list[int]]) -> NanScan:
    """Search these blocks, then zero the null block, where a NaN would reach other requests."""
    from vllm.distributed import get_pp_group

    if check_can_clear(wrapper):
        return NanScan({}, is_complete=False)
    with torch.inference_mode():
        zeroer = require_zeroer(wrapper)
        if zeroer is None:
            return NanScan({}, is_complete=True)
        with synchronized(wrapper), allow_late_compilation():
            searched = {group: np.array(ids, np.int64) for group, ids in blocks_by_group.items()}
            found = list(find_non_finite_by_layer(wrapper, zeroer, searched))
            zeroer.zero_freed([NULL_BLOCK], "nan")

    names = list(wrapper.worker.model_runner.compilation_config.static_forward_context)
    first_layers: dict[int, Layer] = {}
    for name, block_ids in found:
        layer = Layer(get_pp_group().rank_in_group, names.index(name), wrapper.worker.rank, name)
        for block_id in () if block_ids is None else block_ids.tolist():
            first_layers[block_id] = min(layer, first_layers.get(block_id, layer))
    return NanScan(first_layers, is_complete=all(block_ids is not None for _, block_ids in found))


def searched_groups(wrapper: WorkerWrapperBase) -> list[int]:
    search = _attention_search(wrapper)
    return search.groups if search else []


def search_attention(
    wrapper: WorkerWrapperBase, blocks_by_group: Mapping[int, IdArray], is_queued: bool
) -> list[int]:
    if (search := _attention_search(wrapper)) is None:
        return []
    wait_for_blocks = search.start(blocks_by_group)
    return answer_later(wait_for_blocks) if is_queued else wait_for_blocks()


def _attention_search(wrapper: WorkerWrapperBase) -> AttentionSearch | None:
    """Return a search of the cache's present tensors, or None if they cannot be read now."""
    state = STATE.get(wrapper)
    if not state.zeroer or not state.zeroer.bytes_per_block or not is_cache_available(wrapper):
        return None
    if state.attention_search is None or state.attention_search.has_cache_moved():
        state.attention_search = AttentionSearch(wrapper.worker.model_runner, state.zeroer)
    return state.attention_search


def undo_steps(wrapper: WorkerWrapperBase, steps_by_request: Mapping[str, int]) -> None:
    if rewinder := STATE.get(wrapper).rewinder:
        rewinder.undo_on_resume(steps_by_request)


def count_nan_requests(wrapper: WorkerWrapperBase, outcomes: list[Outcome]) -> None:
    STATE.get(wrapper).nan_requests.update(outcomes)
