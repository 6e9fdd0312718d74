"""Searches the attention blocks of a step's prefills for a NaN, without waiting for the device."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.layout import plan_layout
from kvscrub.adapters.moves import Placement
from kvscrub.adapters.non_finite import NON_FINITE_BITS, FlagBlocks
from kvscrub.adapters.selection import backend_for
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.runner import GroupViews
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.runner import (
    adapter_for,
    attention_layers_of_target,
    caches_keys_and_values,
)
from kvscrub.plugin.compat.worker import allow_late_compilation


class AttentionSearch:
    """Takes one launch for each cache group and dtype.

    It leaves out a drafter's layers, whose NaN changes no answer, and the layers of a model's own
    classes, for which an infinity could be an ordinary value.
    """

    def __init__(self, runner: ModelRunner, zeroer: RunnerZeroer) -> None:
        self._device = runner.device
        self._placements: list[Placement] = []
        self._searches: list[tuple[int, FlagBlocks]] = []
        self.layers: set[str] = set()
        """Those that it searches."""
        layers = attention_layers_of_target(runner)
        if plan_search := backend_for(runner.device, zeroer.backend).plan_search:
            for (group, _), views in _plain_floats_of(runner, layers).items():
                self.layers.update(views)
                layout = plan_layout(views, zeroer.num_blocks)
                self._placements.append(Placement(layout))
                with allow_late_compilation():
                    self._searches.append((group, plan_search(layout)))
        self.coverage = f"{len(self.layers)} of {len(layers)} attention layers"

    @property
    def groups(self) -> list[int]:
        return sorted({group for group, _ in self._searches})

    def has_cache_moved(self) -> bool:
        """Whether a tensor has left the addresses that this search reads."""
        return any(placement.storages_changed() for placement in self._placements)

    def start(self, blocks_by_group: Mapping[int, IdArray]) -> Callable[[], list[int]]:
        """Queue the search. Return a function that waits for it, and gives the blocks with NaN."""
        flagged = [
            (ids, flag_blocks(ids).to("cpu", non_blocking=True))
            for group, flag_blocks in self._searches
            if (ids := blocks_by_group.get(group)) is not None
        ]
        copied = torch.get_device_module(self._device).Event()
        copied.record()

        def wait_for_blocks() -> list[int]:
            copied.synchronize()
            return [block_id for ids, flags in flagged for block_id in ids[flags.numpy()].tolist()]

        return wait_for_blocks


def _plain_floats_of(
    runner: ModelRunner, layers: Collection[str]
) -> dict[tuple[int, torch.dtype], GroupViews]:
    """Return those views of the layers that can be searched, by their cache group and dtype."""
    found: dict[tuple[int, torch.dtype], GroupViews] = defaultdict(lambda: defaultdict(list))
    for index, group in enumerate(adapter_for(runner).value_views()):
        for name, views in group.items():
            if name in layers and caches_keys_and_values(runner, name):
                for view in views:
                    if view.tensor.dtype in NON_FINITE_BITS:
                        found[index, view.tensor.dtype][name].append(view)
    return found
