"""The search for NaN and infinity: one launch for all views of a dtype, and one flag per block."""

import numpy as np
import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.non_finite import NON_FINITE_BITS, FlagBlocks
from kvscrub.adapters.ranges import Ranges, ranges_of
from kvscrub.adapters.transfer import ids_to_device
from kvscrub.adapters.views import ResolvedView
from kvscrub.cuda.kernels import flag_non_finite_blocks
from kvscrub.cuda.launcher import compile_once, gpu_index, split_blocks, stream_finder
from kvscrub.cuda.tiles import cut_into_tiles


def plan_search(layout: Layout) -> FlagBlocks:
    """The layout's views have one dtype, and their device is the current one in every call."""
    return _plan(layout.ranges, layout.views[0].tensor.dtype, layout.device)


def find_non_finite(view: ResolvedView, block_ids: IdArray) -> IdArray:
    ids, tensor = np.asarray(block_ids, dtype=np.int64), view.tensor
    if not len(ids):
        return ids
    with torch.cuda.device(gpu_index(tensor.device)):
        flags = _plan(ranges_of(view), tensor.dtype, tensor.device)(ids)
    return ids.compress(flags.cpu().numpy())


def _plan(ranges: Ranges, dtype: torch.dtype, device: torch.device) -> FlagBlocks:
    tiles = cut_into_tiles(ranges)
    table = torch.from_numpy(tiles.table).to(device)
    launch = compile_once(gpu_index(device), flag_non_finite_blocks, dtype.itemsize, tiles.ragged)
    current_stream = stream_finder(gpu_index(device))

    def flag_blocks(block_ids: IdArray) -> torch.Tensor:
        ids = ids_to_device(block_ids.astype(np.int32), device)
        flags = torch.zeros(len(ids), dtype=torch.bool, device=device)
        for first, part, grid in split_blocks(len(table), len(ids)):
            addresses = ids.data_ptr() + first * ids.itemsize, flags.data_ptr() + first
            arguments = (table.data_ptr(), part, *addresses, *NON_FINITE_BITS[dtype])
            launch(grid, current_stream(), arguments)
        return flags

    return flag_blocks
