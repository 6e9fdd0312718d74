"""What the `ascend-310p` back end asks of the device."""

import pytest
import torch

import kvscrub
from kvscrub.ascend.conformance.tiled_caches import BLOCKS, assert_cleared_exactly, tiled
from tests.ascend.zeroers import plain, warm_zeroer

pytestmark = pytest.mark.npu_model("310P")

PADDED = (16, 4, 24, 16)


def copies(count):
    return {"stream read": 1, "device copy": count, "DMA task": count}


def test_neighbouring_ids_take_one_copy_and_nothing_from_the_host(device, warnings):
    keys, values = tiled(), tiled()
    zeroer = warm_zeroer([(keys, values), (keys, values)])
    with device.counting() as calls:
        zeroer.zero_block_ids([5, 1, 2, 2])
    assert (calls, warnings) == (copies(4), [])


def test_checksums_move_only_their_blocks_and_convert_nothing(device):
    keys, values = tiled(), tiled()
    zeroer = warm_zeroer([keys, values])
    with device.counting() as calls:
        checksums = zeroer.checksum_blocks([5, 1, 2])
    assert (calls["conversion"], calls["compilation"], calls["device copy"]) == (0, 0, 4)
    assert calls["bus byte"] == 3 * zeroer.bytes_per_block + checksums.nbytes


def test_in_a_server_plain_tensors_take_tensor_writes_and_no_buffer(device):
    torch.npu.set_compile_mode(jit_compile=False)
    state = plain()
    with device.counting() as calls:
        warm_zeroer(state).zero_block_ids([5, 1, 2])
    assert calls == {"tensor write": 2}


@pytest.mark.parametrize("shape", [(32, 32, 64, 16), PADDED], ids=["proven", "padded"])
def test_in_a_server_clear_all_is_one_write_that_converts_nothing(device, warnings, shape):
    torch.npu.set_compile_mode(jit_compile=False)
    zeroer = warm_zeroer(tiled(shape))
    with device.counting() as calls:
        zeroer.clear_all()
    assert (calls, warnings) == ({"tensor write": 1}, [])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_clear_all_copies_into_a_tensor_with_spare_rows(device, warnings, jit_compile):
    torch.npu.set_compile_mode(jit_compile=jit_compile)
    cache = tiled()
    zeroer = warm_zeroer(kvscrub.CacheView(cache, 0, 4), 6)
    with device.counting() as calls:
        zeroer.clear_all()
    assert (calls, warnings) == (copies(1), [])
    assert_cleared_exactly([cache], range(6))


def test_only_the_unproven_tensor_takes_slices(device, warnings):
    torch.npu.set_compile_mode(jit_compile=False)
    zeroer = warm_zeroer({"proven": tiled(), "padded": tiled((16, 4, 32, 16), torch.int8)})
    with device.counting() as calls:
        zeroer.zero_block_ids([3])
    assert calls == copies(1) | {"tensor write": 1, "conversion": 3, "device allocation": 1}
    (warning,) = warnings
    assert "the physical layout of caches['padded'] is not proven" in warning


def clear_runs_of_every_length(device, zeroer):
    with device.counting() as calls:
        for length in range(1, zeroer.num_blocks + 1):
            zeroer.zero_block_ids(range(length))
        zeroer.clear_all()
    return calls


def test_with_jit_compile_on_vllms_layouts_compile_nothing(device):
    keys_and_values = kvscrub.CacheView(plain((2, BLOCKS, 64)), block_dim=1)
    zeroer = warm_zeroer([tiled(), plain(), keys_and_values])
    assert clear_runs_of_every_length(device, zeroer).keys() == copies(1).keys()


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (lambda: plain((32, 64))[:, :32], "ascend-310p"),
        (lambda: plain((32, 24)), "ascend-310p"),
        (lambda: tiled((32, 4, 24, 16)), "ascend-310p"),
        (lambda: plain((32, 64)), "torch"),
    ],
    ids=["gaps", "not aligned", "padded tiles", "torch"],
)
def test_with_jit_compile_on_other_writes_compile_only_powers_of_two(device, make, backend):
    zeroer = kvscrub.create_zeroer(make(), 32, backend)
    assert clear_runs_of_every_length(device, zeroer)["compilation"] == len([1, 2, 4, 8, 16, 32])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_either_mode_clears_the_same_bytes(device, jit_compile):
    caches = [tiled(), tiled(PADDED), plain(), plain((BLOCKS, 24))]
    zeroer = warm_zeroer(caches)
    torch.npu.set_compile_mode(jit_compile=jit_compile)
    zeroer.zero_block_ids([0, 2, 3, 4, 5, 6])
    assert_cleared_exactly(caches, [0, 2, 3, 4, 5, 6])


def test_each_copy_follows_the_writes_queued_before_it(device):
    caches = [tiled(), plain()]
    zeroer = warm_zeroer(caches)
    for block_id in (1, 4):
        for cache in caches:
            cache.fill_(1)
        zeroer.zero_block_ids([block_id])
        assert_cleared_exactly(caches, [block_id])


@pytest.mark.parametrize(
    ("method", "arguments"), [("zero_block_ids", [[1]]), ("dirty_block_ids", []), ("clear_all", [])]
)
def test_under_capture_it_says_so_and_writes_nothing(device, method, arguments):
    caches = [plain(), tiled()]
    device.capturing = True
    zeroer = warm_zeroer(caches)
    with pytest.raises(kvscrub.KVScrubError, match=f"{method} cannot run under graph capture"):
        getattr(zeroer, method)(*arguments)
    assert_cleared_exactly(caches, [])


def test_plain_tensors_can_be_cleared_whole_under_capture(device):
    torch.npu.set_compile_mode(jit_compile=False)
    state = plain()
    zeroer = kvscrub.create_zeroer(state, BLOCKS)
    device.capturing = True
    zeroer.clear_all()
    assert_cleared_exactly([state], range(BLOCKS))
