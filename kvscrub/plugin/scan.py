"""The audit in a worker: reading its cache, layer by layer."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from kvscrub.adapters.non_finite import NON_FINITE_BITS
from kvscrub.adapters.selection import backend_for, create_zeroer
from kvscrub.adapters.views import resolve_views
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin import releases


class Sighting(NamedTuple):
    """Blocks that were found in just these layers."""

    layers: list[str]
    block_ids: list[int]


class Scan(NamedTuple):
    rank: int
    free_with_data: list[Sighting]
    non_finite: list[Sighting]
    unread_layers: list[str]


def scan_cache(
    runner: Any, zeroer: RunnerZeroer, rank: int, free: list[int], live: Mapping[int, list[int]]
) -> Scan:
    """`live` has each group's sorted ids.

    A layer reads values only in its own group's blocks: sound fp32 state has NaNs as fp16.
    """
    adapted, num_blocks = releases.adapt(runner), zeroer.num_blocks
    layers = list(runner.compilation_config.static_forward_context)
    column_of = {layer: column for column, layer in enumerate(layers)}
    has_data, has_non_finite = np.zeros((2, num_blocks, len(layers)), dtype=np.bool_)

    for group in adapted.cache_views():
        for layer, views in group.items():
            with closing(create_zeroer(views, num_blocks, zeroer.backend)) as reader:
                has_data[reader.dirty_block_ids(), column_of[layer]] = True

    find_non_finite = backend_for(runner.device, zeroer.backend).find_non_finite
    unread = []
    for index, group in enumerate(adapted.value_views()):
        for layer, views in group.items():
            floats = [view for view in views if view.tensor.dtype in NON_FINITE_BITS]
            if not floats:
                unread.append(layer)
            for view in resolve_views(floats, num_blocks):
                has_non_finite[find_non_finite(view, live.get(index, [])), column_of[layer]] = True

    def sightings(flags: Any, block_ids: list[int]) -> list[Sighting]:
        """Each block once, since most of a large pool can be found in most of the layers."""
        alike = defaultdict(list)
        for block_id in block_ids:
            alike[flags[block_id].tobytes()].append(block_id)
        return [
            Sighting(list(compress(layers, row)), ids) for row, ids in alike.items() if any(row)
        ]

    every_live = sorted(set().union(*live.values()))
    return Scan(rank, sightings(has_data, free), sightings(has_non_finite, every_live), unread)
