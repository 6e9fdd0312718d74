"""A worker's half of `KVSCRUB_ON_NAN`, after the check of the logits: searching blocks."""

from collections.abc import Mapping

import numpy as np
import torch

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.worker import allow_late_compilation
from kvscrub.plugin.messages.nan import Layer, NanScan, Outcome
from kvscrub.plugin.worker.audit import find_non_finite_by_layer
from kvscrub.plugin.worker.cache import check_can_clear, require_zeroer, synchronized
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


def undo_steps(wrapper: WorkerWrapperBase, steps_by_request: Mapping[str, int]) -> None:
    if rewinder := STATE.get(wrapper).rewinder:
        rewinder.undo_on_resume(steps_by_request)


def count_nan_requests(wrapper: WorkerWrapperBase, outcomes: list[Outcome]) -> None:
    STATE.get(wrapper).nan_requests.update(outcomes)
