"""Views that torch_npu would not clear correctly are refused before any write."""

import pytest
import torch

import kvscrub
from kvscrub.ascend.conformance.tiled_caches import BLOCKS, assert_cleared_exactly, tiled

pytestmark = pytest.mark.npu_model("310P")

every_backend = pytest.mark.parametrize("backend", ["ascend-310p", "torch"])


@every_backend
@pytest.mark.parametrize(
    ("view", "reason"),
    [(-1, "has one dimension"), (torch.uint8, "another dtype"), (torch.float32, "another dtype")],
    ids=str,
)
def test_a_tiled_tensor_must_keep_its_dtype_and_two_dimensions(device, backend, view, reason):
    with pytest.raises(kvscrub.KVScrubError, match=reason):
        kvscrub.create_zeroer(tiled().view(view), BLOCKS, backend)


@every_backend
def test_a_tiled_tensors_blocks_may_lie_along_a_later_axis(device, backend):
    cache = tiled((2, BLOCKS, 16, 16))
    kvscrub.create_zeroer(kvscrub.CacheView(cache, 1), BLOCKS, backend).zero_block_ids([1, 2, 5])
    assert_cleared_exactly(cache.cpu(), [1, 2, 5])


@pytest.mark.npu_model("A2")
def test_only_a_310p_clears_a_tiled_tensor(device):
    with pytest.raises(kvscrub.KVScrubError, match="only on a 310P"):
        kvscrub.create_zeroer(tiled(), BLOCKS)


@every_backend
@pytest.mark.parametrize(
    ("method", "arguments"), [("zero_block_ids", [[1]]), ("dirty_block_ids", []), ("clear_all", [])]
)
def test_narrow_words_with_gaps_need_jit_compile_off(device, backend, method, arguments):
    keys, wide = tiled(), torch.ones(BLOCKS, 8, dtype=torch.int64).to("npu")
    zeroer = kvscrub.create_zeroer([keys, wide[:, :4]], BLOCKS, backend)
    with pytest.raises(kvscrub.KVScrubError, match=r"set_compile_mode\(jit_compile=False\)"):
        getattr(zeroer, method)(*arguments)
    assert_cleared_exactly([keys, wide], [])

    torch.npu.set_compile_mode(jit_compile=False)
    zeroer.zero_block_ids([1])
    assert_cleared_exactly([keys, wide.cpu()[:, :4].contiguous()], [1])
