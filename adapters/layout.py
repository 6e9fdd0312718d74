"""From the caller's caches to the merged byte ranges that a back end writes."""

from collections import defaultdict
from dataclasses import dataclass

import torch

from kvscrub.adapters.aliasing import SharedByte, find_shared_byte
from kvscrub.adapters.errors import InvalidValueError, UnsafeLayoutError, describe
from kvscrub.adapters.ranges import Ranges, concatenate, count_ranges, merge, ranges_of
from kvscrub.adapters.views import Caches, ResolvedView, require_integer, resolve_views

# Ids travel to the device as 32-bit integers.
MAX_BLOCKS = (1 << 31) - 1
# Counted before merging. vLLM's layouts have at most one range per layer, head and kernel row.
MAX_RANGES_PER_BLOCK = 1 << 20


@dataclass(frozen=True, eq=False)
class Region:
    """Sorted, disjoint ranges that lie in one storage and have one stride."""

    storage: torch.UntypedStorage
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Layout:
    """Exactly the bytes of every block. No byte belongs to two ids."""

    num_blocks: int
    views: tuple[ResolvedView, ...]
    regions: tuple[Region, ...]

    @property
    def device(self) -> torch.device:
        return self.views[0].tensor.device if self.views else torch.device("cpu")

    @property
    def ranges(self) -> Ranges:
        return concatenate([region.ranges for region in self.regions])

    @property
    def bytes_per_block(self) -> int:
        return sum(int(region.ranges.lengths.sum()) for region in self.regions)


def plan_layout(caches: Caches, num_blocks: int, name: str = "caches") -> Layout:
    num_blocks = require_integer("num_blocks", num_blocks)
    if not 1 <= num_blocks <= MAX_BLOCKS:
        raise InvalidValueError(
            f"num_blocks must be from 1 to {MAX_BLOCKS:,}, not {describe(num_blocks)}"
        )
    return plan_views(resolve_views(caches, num_blocks, name), num_blocks)


def plan_views(views: list[ResolvedView], num_blocks: int) -> Layout:
    if (count := sum(map(count_ranges, views))) > MAX_RANGES_PER_BLOCK:
        raise UnsafeLayoutError(
            f"a block is scattered over {count:,} byte ranges, most of them in "
            f"{max(views, key=count_ranges).name}; the limit is {MAX_RANGES_PER_BLOCK:,}"
        )

    layout = Layout(num_blocks, tuple(views), _merge_into_regions(views))
    if views and (shared := find_shared_byte(layout.ranges, num_blocks)):
        raise UnsafeLayoutError(_explain(shared, views))
    return layout


def _merge_into_regions(views: list[ResolvedView]) -> tuple[Region, ...]:
    storages: dict[int, torch.UntypedStorage] = {}
    parts: dict[tuple[int, int], list[Ranges]] = defaultdict(list)
    for view in views:
        storage = view.tensor.untyped_storage()
        base = storage.data_ptr()
        # Storages that wrap foreign memory can start at one address and differ in length.
        storages[base] = max(storage, storages.get(base, storage), key=torch.UntypedStorage.nbytes)
        ranges = ranges_of(view)
        parts[base, int(ranges.strides[0])].append(ranges)
    return tuple(
        Region(storages[base], merge(concatenate(group))) for (base, _), group in parts.items()
    )


def _explain(shared: SharedByte, views: list[ResolvedView]) -> str:
    def holds_byte(view: ResolvedView, block_id: int) -> bool:
        ranges = ranges_of(view)
        offsets = shared.address - (ranges.starts + block_id * ranges.strides)
        return bool(((offsets >= 0) & (offsets < ranges.lengths)).any())

    first, second = (
        next(f"block {block_id} of {view.name}" for view in views if holds_byte(view, block_id))
        for block_id in shared.block_ids
    )
    return f"{first} shares bytes with {second}, so clearing one would damage the other"
