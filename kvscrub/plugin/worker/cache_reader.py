"""Decides which layers of each cache group a read covers, and reads them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from kvscrub.adapters.block_ids import IdArray, pack_block_ids
from kvscrub.adapters.checksums import Part, WaitForRead
from kvscrub.adapters.layout import plan_views
from kvscrub.adapters.moves import Placement
from kvscrub.adapters.non_finite import NON_FINITE_BITS
from kvscrub.adapters.views import ResolvedView, resolve_views
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.constant_layers import has_constant_blocks
from kvscrub.plugin.compat.runner import (
    adapter_for,
    attention_layers_of_target,
    caches_keys_and_values,
    layers_of_drafter,
)
from kvscrub.plugin.compat.views import layer_specs
from kvscrub.plugin.compat.worker import allow_late_compilation


class ReadView(NamedTuple):
    layer: str
    view: ResolvedView
    is_summed: bool
    searched_as: torch.dtype | None


class CacheReader:
    """It leaves out a drafter's layers, whose bytes change no answer.

    It does not search recurrent layers, or those of a model's own classes, for which an infinity
    could be an ordinary value.
    """

    def __init__(self, runner: ModelRunner, zeroer: RunnerZeroer) -> None:
        self._num_blocks = zeroer.num_blocks
        self.views: dict[int, list[ReadView]] = {}
        """Of each cache group of which anything is read."""
        for group, read in _views_to_read(runner, zeroer):
            self.views.setdefault(group, []).append(read)
        parts = {group: _parts_of(views, self._num_blocks) for group, views in self.views.items()}
        self._placements = [Placement(part.layout) for own in parts.values() for part in own]
        with allow_late_compilation():
            self._reader = zeroer.reader_class(parts, runner.device)
        self.is_quick = self._reader.is_quick

        views = [read for group in self.views.values() for read in group]
        summed = {read.layer for read in views if read.is_summed}
        num_layers = sum(map(len, layer_specs(runner.kv_cache_config)))
        self.checksum_coverage = f"{len(summed)} of {num_layers} layers"
        self.num_searched_layers = len({read.layer for read in views if read.searched_as})
        self.num_attention_layers = len(attention_layers_of_target(runner))

    def has_cache_moved(self) -> bool:
        """Whether a tensor has left the addresses that this reads."""
        return any(map(Placement.storages_changed, self._placements))

    def geometry(self) -> list[object]:
        """Two readers with the same geometry give equal bytes equal checksums."""
        storages: dict[int, int] = {}
        described: list[object] = []
        for group, views in self.views.items():
            for layer, view, *treatment in views:
                tensor = view.tensor
                storage = storages.setdefault(tensor.untyped_storage().data_ptr(), len(storages))
                place = storage, tensor.storage_offset(), view.block_dim, view.rows_per_block
                form = tensor.shape, tensor.stride(), tensor.dtype
                described.append((group, layer, treatment, place, form))
        return described

    def start(self, blocks_by_group: Mapping[int, IdArray]) -> WaitForRead:
        """Queue the read on the current stream."""
        return self._reader.start(
            {group: pack_block_ids(ids, self._num_blocks) for group, ids in blocks_by_group.items()}
        )


def _views_to_read(runner: ModelRunner, zeroer: RunnerZeroer) -> Iterator[tuple[int, ReadView]]:
    adapter, layers = adapter_for(runner), runner.compilation_config.static_forward_context
    of_drafter = layers_of_drafter(runner)
    attention = () if adapter.reason_nans_never_arise() else attention_layers_of_target(runner)
    groups = layer_specs(runner.kv_cache_config), adapter.cache_views(), adapter.value_views()
    for group, (specs, whole, values) in enumerate(zip(*groups, strict=True)):
        for name, spec in specs.items():
            is_constant = has_constant_blocks(runner, layers[name], spec)
            is_summed = is_constant and name not in of_drafter
            # A block that no step clears has old bytes, which can look like NaN.
            is_cleared = group not in zeroer.uncleared_groups
            is_searched = is_cleared and name in attention and caches_keys_and_values(runner, name)
            views = (values[name] if is_searched else None) or whole[name]
            for view in resolve_views(views, zeroer.num_blocks, name):
                dtype = view.tensor.dtype
                searched_as = dtype if is_searched and dtype in NON_FINITE_BITS else None
                if is_summed or searched_as:
                    yield group, ReadView(name, view, is_summed, searched_as)


def _parts_of(views: list[ReadView], num_blocks: int) -> list[Part]:
    alike: dict[tuple[bool, torch.dtype | None], list[ResolvedView]] = defaultdict(list)
    for read in views:
        alike[read.is_summed, read.searched_as].append(read.view)
    return [Part(plan_views(own, num_blocks), *treatment) for treatment, own in alike.items()]
