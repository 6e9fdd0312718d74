"""Searches the attention blocks of a step's prefills for a NaN, without waiting for the device."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.layout import plan_views
from kvscrub.adapters.moves import Placement
from kvscrub.adapters.non_finite import NON_FINITE_BITS, FlagBlocks
from kvscrub.adapters.selection import backend_for
from kvscrub.adapters.views import ResolvedView, resolve_views
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.runner import adapter_for, attention_layers_of_target
from kvscrub.plugin.compat.worker import allow_late_compilation


class AttentionSearch:
    """Takes one launch for each cache group and dtype.

    It leaves out a drafter's layers, whose NaN changes no answer, and layers of any other class
    than vLLM's attention, for which an infinity could be an ordinary value.
    """

    def __init__(self, runner: ModelRunner, zeroer: RunnerZeroer) -> None:
        self._device = runner.device
        self._placements: list[Placement] = []
        self._searches: list[tuple[int, FlagBlocks]] = []
        if plan_search := backend_for(runner.device, zeroer.backend).plan_search:
            for (group, _), views in _attention_views(runner, zeroer.num_blocks).items():
                layout = plan_views(views, zeroer.num_blocks)
                self._placements.append(Placement(layout))
                with allow_late_compilation():
                    self._searches.append((group, plan_search(layout)))

    @property
    def groups(self) -> list[int]:
        return sorted({group for group, _ in self._searches})

    def has_cache_moved(self) -> bool:
        return any(placement.storages_changed() for placement in self._placements)

    def start(self, blocks_by_group: Mapping[int, IdArray]) -> Callable[[], list[int]]:
        """Queue the search. The result waits for it, and returns the blocks that have a NaN."""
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


def _attention_views(
    runner: ModelRunner, num_blocks: int
) -> dict[tuple[int, torch.dtype], list[ResolvedView]]:
    """Return the views of plain floats, by their cache group and dtype."""
    layers = attention_layers_of_target(runner)
    views = defaultdict(list)
    for index, group in enumerate(adapter_for(runner).value_views()):
        for view in resolve_views([group[name] for name in group if name in layers], num_blocks):
            if view.tensor.dtype in NON_FINITE_BITS:
                views[index, view.tensor.dtype].append(view)
    return views
