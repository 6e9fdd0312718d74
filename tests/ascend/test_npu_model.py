"""The model must catch the mistakes that the other tests count on it to catch."""

import sys

import pytest
import torch

from kvscrub.ascend.conformance.tiled_caches import assert_cleared_exactly, tiled
from tests.ascend.npu_model.device import STREAM_HANDLE, Refused
from tests.ascend.npu_model.runtime import DEVICE_TO_DEVICE
from tests.ascend.zeroers import plain

pytestmark = pytest.mark.npu_model("310P")


def as_product(statement, **names):
    exec(statement, {"__name__": "kvscrub.mistake", "torch": torch, **names})


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("state.index_fill_(0, torch.tensor([1]), 0)", "index_fill_.* has not been traced"),
        ("state.mul_(0)", "mul.* has not been traced"),
        ("state.amax()", "amax.* has not been traced"),
        ("state.view(torch.bfloat16).zero_()", "has no torch.bfloat16"),
        ("keys.view(torch.int16).zero_()", "through another dtype"),
        ("keys.view(-1)[:16].zero_()", "fewer than two dimensions"),
        ("keys[1:3].fill_(1)", "fill_.* part of a tiled"),
        ("keys[1:3].copy_(keys[1:3].cpu())", "on the host and a contiguous part of a tiled"),
        ("keys[1:3].copy_(one.expand(2, 32, 64, 16))", "a strided plain tensor and"),
        ("keys[1:2, :1, :1, :1].copy_(one.view(1, 1, 1, 1))", "storage has one dimension"),
        ("keys[1:3].copy_(one.view(1, 1).cpu().to('npu'))", "which broadcasts"),
        ("state.copy_(state.cpu().half())", "which casts"),
        ("state.view(torch.int16)[:, :4].zero_()", "narrower dtype .* jit_compile on"),
    ],
)
def test_it_refuses_what_has_not_been_traced_and_what_a_310p_lacks(device, statement, reason):
    with pytest.raises(Refused, match=reason):
        as_product(statement, state=torch.ones(4, 8, device="npu"), keys=tiled(), one=plain([1]))


def test_a_copy_from_the_host_into_a_tiled_slice_lands_at_the_start(device):
    keys = tiled()
    keys[8:12].copy_(torch.zeros(4, 32, 64, 16, dtype=torch.float16))
    assert_cleared_exactly([keys], [0])


def test_a_copy_from_flat_storage_into_a_tiled_slice_does_not_broadcast(device):
    keys = tiled()
    keys[8:12].copy_(plain([1]).zero_())
    assert keys.cpu().eq(0).nonzero().tolist() == [[8, 0, 0, 0]]


@pytest.fixture(params=["copy", "memset"])
def write(request, device):
    """One of the runtime's writes, on a stream handle that was read earlier."""
    rt, zeros = sys.modules["acl.rt"], torch.zeros(64, dtype=torch.int8).to("npu")
    device.drain()
    if request.param == "memset":
        return lambda at, room, count: rt.memset_async(at, room, 0, count, STREAM_HANDLE)
    return lambda at, room, count: rt.memcpy_async(
        at, room, zeros.data_ptr(), count, DEVICE_TO_DEVICE, STREAM_HANDLE
    )


def test_a_write_on_a_cached_stream_overtakes_a_queued_one(write):
    keys = tiled()
    assert write(keys.data_ptr(), 64, 64) == 0
    assert_cleared_exactly([keys], [])


@pytest.mark.parametrize(("room", "count"), [(63, 64), (65, 64), (64, 0)])
def test_a_write_is_bounds_checked(write, room, count):
    keys = tiled()
    with pytest.raises(Refused, match="room"):
        write(keys.data_ptr() + keys.nbytes - 64, room, count)


def test_a_write_into_padded_tiles_is_refused(write):
    keys = tiled((16, 4, 24, 16))
    with pytest.raises(Refused, match="by logical address"):
        write(keys.data_ptr(), 64, 64)


@pytest.mark.parametrize("write", ["copy"], indirect=True)
@pytest.mark.parametrize(("offset", "count", "reason"), [(32, 64, "a copy"), (0, 128, "room")])
def test_a_copy_must_be_aligned_and_inside_its_source(write, offset, count, reason):
    keys = tiled()
    with pytest.raises(Refused, match=reason):
        write(keys.data_ptr() + offset, count, count)


@pytest.mark.parametrize(("jit_compile", "compilations"), [(True, 2), (False, 0)])
def test_it_compiles_once_for_each_shape(device, jit_compile, compilations):
    state = plain()
    torch.npu.set_compile_mode(jit_compile=jit_compile)
    with device.counting() as calls:
        for rows in (slice(0, 1), slice(1, 2), slice(2, 5)):
            state[rows].zero_()
    assert calls["compilation"] == compilations


@pytest.mark.parametrize(
    ("statement", "allocations", "bus_bytes"),
    [
        ("state[1:3].zero_()", 0, 0),
        ("state[:, :8].zero_()", 1, 0),
        ("keys[1:3].zero_()", 1, 0),
        ("torch.ones(5, dtype=torch.int32).to('npu')", 1, 20),
        ("state[0].cpu()", 0, 128),
    ],
)
def test_it_counts_allocations_and_bus_bytes(device, statement, allocations, bus_bytes):
    tensors = {"state": plain(), "keys": tiled()}
    with device.counting() as calls:
        as_product(statement, **tensors)
    assert (calls["device allocation"], calls["bus byte"]) == (allocations, bus_bytes)
