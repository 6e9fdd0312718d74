"""A worker's half of an audit: reading its cache, layer by layer."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from itertools import compress

import numpy as np
import numpy.typing as npt
import torch

from kvscrub.adapters.non_finite import NON_FINITE_BITS
from kvscrub.adapters.selection import backend_for, create_zeroer
from kvscrub.adapters.views import resolve_views
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.runner import adapter_for
from kvscrub.plugin.compat.worker import allow_late_compilation
from kvscrub.plugin.messages.audit import CacheScan, LayerBlocks
from kvscrub.plugin.worker.cache_access import require_zeroer, synchronized


def scan(
    wrapper: WorkerWrapperBase, free: list[int], live_by_group: Mapping[int, list[int]]
) -> CacheScan:
    """Find the free blocks that hold data, and the live ones that hold a NaN or an infinity."""
    with torch.inference_mode():
        zeroer = require_zeroer(wrapper)
        if zeroer is None:
            return CacheScan(wrapper.global_rank, [], [], [])
        with synchronized(wrapper), allow_late_compilation():
            return _scan_layers(wrapper, zeroer, free, live_by_group)


def _scan_layers(
    wrapper: WorkerWrapperBase,
    zeroer: RunnerZeroer,
    free: list[int],
    live_by_group: Mapping[int, list[int]],
) -> CacheScan:
    runner, num_blocks = wrapper.worker.model_runner, zeroer.num_blocks
    adapter = adapter_for(runner)
    layers = list(runner.compilation_config.static_forward_context)
    column_of = {layer: column for column, layer in enumerate(layers)}
    has_data, has_non_finite = np.zeros((2, num_blocks, len(layers)), dtype=np.bool_)

    for group in adapter.cache_views():
        for layer, views in group.items():
            with closing(create_zeroer(views, num_blocks, zeroer.backend)) as reader:
                has_data[reader.dirty_block_ids(), column_of[layer]] = True

    non_finite, unread = find_non_finite_by_layer(wrapper, zeroer, live_by_group)
    for layer, block_ids in non_finite.items():
        has_non_finite[block_ids, column_of[layer]] = True

    all_live = sorted(set().union(*live_by_group.values()))
    return CacheScan(
        wrapper.global_rank,
        free_with_data=_group_by_layers(free, has_data, layers),
        non_finite=_group_by_layers(all_live, has_non_finite, layers),
        unread_layers=unread,
    )


def find_non_finite_by_layer(
    wrapper: WorkerWrapperBase, zeroer: RunnerZeroer, blocks_by_group: Mapping[int, list[int]]
) -> tuple[dict[str, list[int]], list[str]]:
    """Return each layer's blocks that hold a NaN or an infinity, and the layers with no floats."""
    runner = wrapper.worker.model_runner
    find_non_finite = backend_for(runner.device, zeroer.backend).find_non_finite
    found: dict[str, list[int]] = defaultdict(list)
    unread = []
    for index, group in enumerate(adapter_for(runner).value_views()):
        # Read only this group's own blocks. Valid fp32 state looks like NaN when read as fp16.
        block_ids = blocks_by_group.get(index, [])
        for layer, views in group.items():
            floats = [view for view in views if view.tensor.dtype in NON_FINITE_BITS]
            if not floats:
                unread.append(layer)
            for view in resolve_views(floats, zeroer.num_blocks):
                found[layer] += find_non_finite(view, block_ids)
    return found, unread


def _group_by_layers(
    block_ids: list[int], flags: npt.NDArray[np.bool_], layers: list[str]
) -> list[LayerBlocks]:
    """Group the flagged blocks by the layers in which they are flagged. `flags` is [block, layer].

    This lists each block once. A list for each layer could repeat most of a large pool.
    """
    by_row = defaultdict(list)
    for block_id in block_ids:
        by_row[flags[block_id].tobytes()].append(block_id)
    return [
        LayerBlocks(list(compress(layers, row)), ids) for row, ids in by_row.items() if any(row)
    ]
