"""What the `ascend-310p` back end asks of the device, and what it does when that fails."""

import sys

import pytest
import torch

import kvscrub
from tests.ascend.tiled_caches import BLOCKS, assert_cleared_exactly, tiled

pytestmark = pytest.mark.npu_model("310P")


def test_neighbouring_ids_take_one_memset_and_no_conversion(device, warnings):
    keys, values = tiled(), tiled()
    zeroer = kvscrub.create_zeroer([(keys, values), (keys, values)], BLOCKS)
    with device.counting() as calls:
        zeroer.zero_block_ids([5, 1, 2, 2])
    assert (calls, warnings) == ({"stream read": 1, "memset": 4}, [])


def test_plain_tensors_take_tensor_writes(device):
    zeroer = kvscrub.create_zeroer(torch.ones(BLOCKS, 64, device="npu"), BLOCKS)
    with device.counting() as calls:
        zeroer.zero_block_ids([5, 1, 2])
    assert calls == {"tensor write": 2}


@pytest.mark.parametrize("shape", [(32, 32, 64, 16), (16, 4, 24, 16)], ids=["proven", "padded"])
def test_clear_all_converts_nothing_even_without_the_memset(device, warnings, shape):
    zeroer = kvscrub.create_zeroer(tiled(shape), BLOCKS)
    device.memsets_until_failure = 0
    with device.counting() as calls:
        zeroer.clear_all()
    assert (calls, warnings) == ({"tensor write": 1}, [])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"memsets_until_failure": 0}, "failed with error 507899"),
        ({"memsets_until_failure": 3}, "failed with error 507899"),
        ({"memsets_until_failure": 1, "memset_failure": OSError("gone")}, "raised OSError"),
        ({"stream_handle": 0}, "could not submit its queued work"),
    ],
    ids=["first call", "last call", "exception", "no stream"],
)
def test_a_failing_memset_gives_way_to_slices_with_one_warning(device, warnings, fault, cause):
    caches = [tiled(), tiled()]
    zeroer = kvscrub.create_zeroer(caches, BLOCKS)
    vars(device).update(fault)
    zeroer.zero_block_ids([1, 2, 5])
    with device.counting() as later_calls:
        zeroer.zero_block_ids([7])

    assert_cleared_exactly(caches, [1, 2, 5, 7])
    assert later_calls == {"tensor write": 2, "conversion": 6}
    (warning,) = warnings
    assert cause in warning
    assert "converts its whole cache tensor three times" in warning


def test_without_acl_it_writes_slices(warnings, monkeypatch):
    monkeypatch.setitem(sys.modules, "acl", None)
    cache = tiled()
    kvscrub.create_zeroer(cache, BLOCKS).zero_block_ids([1, 2, 5])
    assert_cleared_exactly([cache], [1, 2, 5])
    (warning,) = warnings
    assert "acl.rt.memset_async is not available" in warning


def test_warmup_finds_a_memset_that_writes_nothing(device, warnings):
    cache = tiled()
    zeroer = kvscrub.create_zeroer(cache, BLOCKS)
    device.memsets_until_failure, device.memset_failure = 0, 0
    zeroer.warmup()
    zeroer.zero_block_ids([3])
    assert_cleared_exactly([cache], [3])
    (warning,) = warnings
    assert "wrote nothing" in warning


def test_only_the_unproven_tensor_takes_slices(device, warnings):
    caches = {"proven": tiled(), "padded": tiled((16, 4, 32, 16), torch.int8)}
    zeroer = kvscrub.create_zeroer(caches, BLOCKS)
    with device.counting() as calls:
        zeroer.zero_block_ids([3])
    assert calls == {"stream read": 1, "memset": 1, "tensor write": 1, "conversion": 3}
    (warning,) = warnings
    assert "the physical layout of caches['padded'] is not proven" in warning


@pytest.mark.parametrize(
    ("method", "arguments"), [("zero_block_ids", [[1]]), ("dirty_block_ids", []), ("clear_all", [])]
)
def test_under_capture_it_says_so_and_writes_nothing(device, method, arguments):
    caches = [torch.ones(BLOCKS, 64, device="npu"), tiled()]
    zeroer = kvscrub.create_zeroer(caches, BLOCKS)
    device.capturing = True
    with pytest.raises(kvscrub.KVScrubError, match=f"{method} cannot run under graph capture"):
        getattr(zeroer, method)(*arguments)
    assert_cleared_exactly(caches, [])


def test_plain_tensors_can_be_cleared_whole_under_capture(device):
    state = torch.ones(BLOCKS, 64, device="npu")
    zeroer = kvscrub.create_zeroer(state, BLOCKS)
    device.capturing = True
    zeroer.clear_all()
    assert_cleared_exactly([state], range(BLOCKS))
