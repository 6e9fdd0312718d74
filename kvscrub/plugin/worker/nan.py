"""A worker's half of `KVSCRUB_ON_NAN`, after the check of the logits: searching blocks."""

from collections.abc import Mapping

import numpy as np
import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.worker import allow_late_compilation, answer_later
from kvscrub.plugin.messages.nan import Layer, NanScan, Outcome
from kvscrub.plugin.worker.attention_search import AttentionSearch
from kvscrub.plugin.worker.audit import find_non_finite_by_layer
from kvscrub.plugin.worker.cache import (
    check_can_clear,
    is_cache_available,
    require_zeroer,
    synchronized,
)
from kvscrub.plugin.worker.state import STATE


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
    search = attention_search(wrapper)
    return search.groups if search else []


def search_attention(
    wrapper: WorkerWrapperBase, blocks_by_group: Mapping[int, IdArray], is_queued: bool
) -> list[int]:
    if (search := attention_search(wrapper)) is None:
        return []
    wait_for_blocks = search.start(blocks_by_group)
    return answer_later(wait_for_blocks) if is_queued else wait_for_blocks()


def attention_search(wrapper: WorkerWrapperBase) -> AttentionSearch | None:
    """Return a search of the cache's present tensors, or None if they cannot be read now."""
    state = STATE.get(wrapper)
    # A block that a step did not clear has old bytes, which can look like NaN.
    if state.nans_unhandled_because or state.step_limit:
        return None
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
