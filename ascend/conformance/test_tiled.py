"""The contract for FRACTAL_NZ tensors, on a 310P or on its model."""

import pytest
import torch

import kvscrub
from kvscrub.ascend.conformance.tiled_caches import BLOCKS, assert_cleared_exactly, tiled

pytestmark = pytest.mark.ascend_310p


@pytest.fixture(params=["ascend-310p", "torch"])
def backend(request):
    return request.param


@pytest.mark.parametrize("block_ids", [[0], [7], [5, 1, 2, 2], range(BLOCKS)], ids=str)
def test_each_tensor_has_its_own_rows_per_block(backend, block_ids):
    state = torch.ones(BLOCKS, 5, 96, dtype=torch.float16).to("npu")
    caches = [tiled(), tiled(), tiled((16, 8, 128, 16)), state]
    kvscrub.create_zeroer(caches, BLOCKS, backend).zero_block_ids(block_ids)
    assert_cleared_exactly(caches, block_ids)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((16, 4, 24, 16), torch.float16), ((16, 4, 32, 16), torch.int8), ((32, 48), torch.float16)],
    ids=["padded rows", "padded columns", "blocks inside the tiles"],
)
def test_layouts_that_strides_do_not_describe(backend, shape, dtype):
    cache = tiled(shape, dtype)
    kvscrub.create_zeroer(cache, BLOCKS, backend).zero_block_ids([1, 2, 5])
    assert_cleared_exactly([cache], [1, 2, 5])


def test_clear_all_keeps_rows_that_are_no_blocks(backend):
    whole, with_spare_rows = tiled(), tiled()
    kvscrub.create_zeroer(whole, BLOCKS, backend).clear_all()
    kvscrub.create_zeroer(kvscrub.CacheView(with_spare_rows, 0, 4), 6, backend).clear_all()
    assert_cleared_exactly([whole], range(BLOCKS))
    assert_cleared_exactly([with_spare_rows], range(6))


def test_a_slice_of_a_tiled_tensor_keeps_the_rest(backend):
    cache = tiled()
    zeroer = kvscrub.create_zeroer(cache[8:24], 4, backend)
    zeroer.zero_block_ids([1])
    assert_cleared_exactly([cache], [3])
    zeroer.clear_all()
    assert_cleared_exactly([cache], range(2, 6))


def test_one_element_makes_a_block_dirty(backend):
    values = torch.zeros(32, 32, 64, 16, dtype=torch.float16)
    values[4, 0, 0, 0], values[27, -1, -1, -1] = -0.0, 1
    zeroer = kvscrub.create_zeroer(tiled().copy_(values), BLOCKS, backend)
    zeroer.warmup()
    assert zeroer.dirty_block_ids() == [1, 6]


def test_a_clear_follows_the_writes_queued_before_it(backend):
    cache = tiled()
    zeroer = kvscrub.create_zeroer(cache, BLOCKS, backend)
    for block_id in (1, 4, 6):
        cache.fill_(1)
        zeroer.zero_block_ids([block_id])
        assert_cleared_exactly([cache], [block_id])


@pytest.mark.parametrize("shape", [(32, 4, 32, 16), (16, 4, 24, 16)], ids=["gapless", "padded"])
def test_checksums_of_tiled_blocks(backend, shape):
    blocks = torch.rand(torch.Size(shape).numel() // BLOCKS).half().repeat(BLOCKS, 1)
    blocks[1, 0] = blocks[2, -1] = 2
    blocks[3] = blocks[3].roll(16)
    zeroer = kvscrub.create_zeroer(tiled(shape).copy_(blocks.view(shape)), BLOCKS, backend)
    zeroer.zero_block_ids([4])
    copy, *different = zeroer.checksum_blocks([7, 0, 1, 2, 3, 4]).cpu().tolist()
    assert (copy, different[-1], len(set(different))) == (different[0], 0, 5)
