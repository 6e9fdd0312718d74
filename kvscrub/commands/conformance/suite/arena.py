"""The oracle for byte tests. It shares no code with the product."""

import itertools

import numpy as np
import torch

from kvscrub import CacheView

GUARD_BYTES = 256


class Arena:
    """Memory full of non-zero noise, with guards at both ends, to carve views from."""

    def __init__(self, size, device="cpu"):
        size = -(-size // 16) * 16 + 2 * GUARD_BYTES
        self.noise = np.random.default_rng(0).integers(1, 256, size, dtype=np.uint8)
        self.memory = torch.from_numpy(self.noise.copy()).to(device)

    def view(self, shape, strides=None, *, offset=0, dtype=torch.uint8):
        """`offset` is in bytes, and `strides` are in elements."""
        strides = strides or torch.empty(shape, device="meta").stride()
        first = (GUARD_BYTES + offset) // dtype.itemsize
        return self.memory.view(dtype).as_strided(shape, strides, first)

    def refill(self):
        self.memory.copy_(torch.from_numpy(self.noise))

    def offsets_of(self, views, num_blocks, block_id):
        """The offset of every byte of a block, found element by element."""
        found = []
        for view in views:
            view = view if isinstance(view, CacheView) else CacheView(view)
            tensor, dim = view.tensor, view.block_dim % view.tensor.ndim
            rows = view.rows_per_block or tensor.shape[dim] // num_blocks
            indices = [np.arange(size) for size in tensor.shape]
            indices[dim] = np.arange(block_id * rows, (block_id + 1) * rows)
            elements = sum(map(np.multiply, np.ix_(*indices), tensor.stride()))
            firsts = tensor.data_ptr() - self.memory.data_ptr() + elements * tensor.itemsize
            found.append(np.add.outer(firsts.ravel(), np.arange(tensor.itemsize)).ravel())
        return np.unique(np.concatenate(found))

    def shares_bytes(self, views, num_blocks):
        blocks = [set(self.offsets_of(views, num_blocks, block)) for block in range(num_blocks)]
        return any(first & second for first, second in itertools.combinations(blocks, 2))

    def assert_cleared_exactly(self, views, num_blocks, block_ids):
        expected = self.noise.copy()
        for block_id in set(block_ids):
            expected[self.offsets_of(views, num_blocks, block_id)] = 0
        np.testing.assert_array_equal(self.memory.cpu().numpy(), expected)

    def assert_untouched(self):
        np.testing.assert_array_equal(self.memory.cpu().numpy(), self.noise)
