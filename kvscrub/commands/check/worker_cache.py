"""Reading and filling a worker's cache for the check, through `collective_rpc`.

These functions index the cache's tensors directly, and so do not depend on the byte ranges that the
zeroer writes. They only copy, and in a tensor's own dtype, because some devices allow no more.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvscrub.adapters.views import CacheView
from kvscrub.integration.runner import GroupViews
from kvscrub.plugin.compat.runner import adapter_for, request_update_method
from kvscrub.plugin.patching import wrap

RECEIVED_BLOCKS = "kvscrub_received_blocks"
"""An extra attribute of a step's scheduler output: for each group, the ids that it received."""

# As every byte of a value, this is NaN in any float type but AMD's fp8.
_NAN_BYTE = 0xFF
# This one makes a huge finite value. A device that saturates would turn a NaN into a harmless 0.
_HUGE_BYTE = 0x7B


@dataclass(frozen=True)
class Exposure:
    """How many bytes some blocks have, and how many of those are not zero."""

    nonzero_bytes: int = 0
    received_bytes: int = 0

    def __add__(self, other: "Exposure") -> "Exposure":
        return Exposure(
            self.nonzero_bytes + other.nonzero_bytes, self.received_bytes + other.received_bytes
        )


def watch_received_blocks(worker: Any) -> None:
    """Inspect each step's new blocks, after any clear and before any layer runs."""
    runner = worker.model_runner
    groups = adapter_for(runner).cache_views()
    worker.kvscrub_exposure = Exposure()

    def inspect_afterwards(update: Callable[[Any], Any], scheduler_output: Any) -> Any:
        result = update(scheduler_output)
        worker.kvscrub_exposure += _count(groups, getattr(scheduler_output, RECEIVED_BLOCKS, ()))
        return result

    wrap(runner, request_update_method(runner), inspect_afterwards)


def take_exposure(worker: Any) -> Exposure:
    exposure: Exposure = worker.kvscrub_exposure
    worker.kvscrub_exposure = Exposure()
    return exposure


def inspect_blocks(worker: Any, ids_by_group: Sequence[list[int]]) -> Exposure:
    return _count(adapter_for(worker.model_runner).cache_views(), ids_by_group)


@torch.inference_mode()
def fill_blocks(worker: Any, first: int, count: int, poison: bool) -> None:
    """Fill the blocks with poison, or with zeros."""
    adapter = adapter_for(worker.model_runner)
    poison_byte = _HUGE_BYTE if adapter.reason_nans_never_arise() else _NAN_BYTE
    for view in _views(adapter.cache_views()):
        blocks = _blocks(view, first, count)
        bits = torch.full((blocks.element_size(),), poison_byte if poison else 0, dtype=torch.uint8)
        adapter.write(blocks, bits.view(blocks.dtype).to(blocks.device))


def save_blocks(worker: Any, ids_by_group: Sequence[list[int]]) -> None:
    groups = adapter_for(worker.model_runner).cache_views()
    worker.kvscrub_saved_blocks = {
        block_id: [_blocks(view, block_id, 1).to("cpu", copy=True) for view in _views([group])]
        for group, block_ids in zip(groups, ids_by_group, strict=False)
        for block_id in block_ids
    }


@torch.inference_mode()
def write_saved_blocks(worker: Any, ids_by_group: Sequence[list[int]]) -> None:
    adapter = adapter_for(worker.model_runner)
    for group, block_ids in zip(adapter.cache_views(), ids_by_group, strict=False):
        for block_id in block_ids:
            saved = worker.kvscrub_saved_blocks[block_id]
            for view, values in zip(_views([group]), saved, strict=True):
                adapter.write(_blocks(view, block_id, 1), values)


def _count(groups: list[GroupViews], ids_by_group: Sequence[list[int]]) -> Exposure:
    total = Exposure()
    for group, block_ids in zip(groups, ids_by_group, strict=False):
        for view in _views([group]):
            for block_id in block_ids:
                held = _blocks(view, block_id, 1).cpu().contiguous().view(torch.uint8)
                total += Exposure(int(held.count_nonzero()), held.numel())
    return total


def _views(groups: list[GroupViews]) -> Iterator[CacheView]:
    return (view for group in groups for views in group.values() for view in views)


def _blocks(view: CacheView, first: int, count: int) -> torch.Tensor:
    rows = view.rows_per_block or 1
    return view.tensor.narrow(view.block_dim, first * rows, count * rows)
