"""A worker's half of an audit: reading its cache, layer by layer.

A pool can have a million blocks, so nothing here runs Python code for each block.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import compress

import numpy as np
import numpy.typing as npt
import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.non_finite import NON_FINITE_BITS
from kvscrub.adapters.selection import backend_for, create_zeroer
from kvscrub.adapters.views import resolve_views
from kvscrub.adapters.zeroer import dirty_flags
from kvscrub.integration.zeroer import NULL_BLOCK, RunnerZeroer
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.runner import adapter_for
from kvscrub.plugin.compat.worker import allow_late_compilation
from kvscrub.plugin.messages.audit import CacheScan, LayerBlocks
from kvscrub.plugin.worker.cache import require_zeroer, synchronized


def scan(
    wrapper: WorkerWrapperBase, free: IdArray, live_by_group: Mapping[int, IdArray]
) -> CacheScan:
    """Find the free blocks that hold data, and the other ones that hold a NaN or an infinity."""
    with torch.inference_mode():
        zeroer = require_zeroer(wrapper)
        if zeroer is None:
            return CacheScan(wrapper.worker.rank, [], [], [], [])
        with synchronized(wrapper), allow_late_compilation():
            return _scan_layers(wrapper, zeroer, free, live_by_group)


def _scan_layers(
    wrapper: WorkerWrapperBase,
    zeroer: RunnerZeroer,
    free: IdArray,
    live_by_group: Mapping[int, IdArray],
) -> CacheScan:
    runner, num_blocks = wrapper.worker.model_runner, zeroer.num_blocks
    layers = list(runner.compilation_config.static_forward_context)
    groups = adapter_for(runner).cache_views()

    has_data = _LayerFlags(layers, num_blocks)
    for group in groups:
        for layer, views in group.items():
            with closing(create_zeroer(views, num_blocks, zeroer.backend)) as reader:
                has_data.flag(layer, dirty_flags(reader))

    # Every group's block table can point at the null block.
    searched = {i: np.insert(live_by_group[i], 0, NULL_BLOCK) for i in range(len(groups))}
    has_non_finite, unread = _LayerFlags(layers, num_blocks), []
    for layer, found in find_non_finite_by_layer(wrapper, zeroer, searched):
        if found is None:
            unread.append(layer)
        elif len(found):
            flags = np.zeros(num_blocks, dtype=np.bool_)
            flags[found] = True
            has_non_finite.flag(layer, flags)

    all_but_null = np.delete(np.arange(num_blocks), NULL_BLOCK)
    return CacheScan(
        wrapper.worker.rank,
        free_with_data=has_data.group_by_layers(free),
        non_finite=has_non_finite.group_by_layers(all_but_null),
        null_block=has_non_finite.group_by_layers(np.array([NULL_BLOCK])),
        unread_layers=unread,
    )


def find_non_finite_by_layer(
    wrapper: WorkerWrapperBase, zeroer: RunnerZeroer, blocks_by_group: Mapping[int, IdArray]
) -> Iterator[tuple[str, IdArray | None]]:
    """For each tensor of each layer, yield the blocks that hold a NaN or an infinity.

    For a layer that has no plain floats, and so cannot be searched, yield None.
    """
    runner = wrapper.worker.model_runner
    find_non_finite = backend_for(runner.device, zeroer.backend).find_non_finite
    for index, group in enumerate(adapter_for(runner).value_views()):
        for layer, views in group.items():
            floats = [view for view in views if view.tensor.dtype in NON_FINITE_BITS]
            if not floats:
                yield layer, None
            # Read only this group's own blocks. Valid fp32 state looks like NaN when read as fp16.
            if index in blocks_by_group:
                for view in resolve_views(floats, zeroer.num_blocks):
                    yield layer, find_non_finite(view, blocks_by_group[index])


class _LayerFlags:
    """One bit for each layer and block."""

    def __init__(self, layers: list[str], num_blocks: int) -> None:
        self._layers = layers
        self._positions = {layer: position for position, layer in enumerate(layers)}
        self._bits = np.zeros((-(-len(layers) // 8), num_blocks), dtype=np.uint8)

    def flag(self, layer: str, blocks: npt.NDArray[np.bool_]) -> None:
        row, bit = divmod(self._positions[layer], 8)
        self._bits[row] |= blocks * np.uint8(1 << bit)

    def group_by_layers(self, block_ids: IdArray) -> list[LayerBlocks]:
        """Group the flagged ones of these sorted blocks by the layers in which they are flagged.

        This lists each block once. A list for each layer could repeat most of a large pool.
        """
        block_ids = block_ids[self._bits.max(0)[block_ids] != 0]
        if not len(block_ids):
            return []
        block_ids = block_ids[np.lexsort(self._bits.take(block_ids, 1))]
        bits = self._bits.take(block_ids, 1)
        starts = 1 + np.flatnonzero((bits[:, 1:] != bits[:, :-1]).any(0))
        groups = sorted(np.split(block_ids, starts), key=lambda group: group[0])
        return [LayerBlocks(self._layers_of(group[0]), group) for group in groups]

    def _layers_of(self, block_id: int) -> list[str]:
        flags = np.unpackbits(self._bits[:, block_id], bitorder="little")
        return list(compress(self._layers, flags.tolist()))
