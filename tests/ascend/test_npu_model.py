"""The model must catch the mistakes that the other tests count on it to catch."""

import pytest
import torch

from tests.ascend.npu_model.device import STREAM_HANDLE, Refused
from tests.ascend.tiled_caches import assert_cleared_exactly, tiled

pytestmark = pytest.mark.npu_model("310P")


def as_product(statement, **names):
    exec(statement, {"__name__": "kvscrub.mistake", "torch": torch, **names})


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("state.index_fill_(0, torch.tensor([1]), 0)", "allow-list"),
        ("state.mul_(0)", "allow-list"),
        ("state.view(torch.bfloat16).zero_()", "has no torch.bfloat16"),
        ("keys.view(torch.int16).zero_()", "through another dtype"),
    ],
)
def test_it_refuses_what_a_310p_lacks(statement, reason):
    with pytest.raises(Refused, match=reason):
        as_product(statement, state=torch.ones(4, 8, device="npu"), keys=tiled())


def test_a_memset_on_a_cached_stream_overtakes_a_queued_write(device):
    keys = tiled()
    device.memset_async(keys.data_ptr(), keys.nbytes, 0, keys.nbytes, STREAM_HANDLE)
    assert_cleared_exactly([keys], [])


@pytest.mark.parametrize(("room", "count"), [(64, 65), (65, 64), (64, 0)])
def test_a_memset_is_bounds_checked(device, room, count):
    keys = tiled()
    with pytest.raises(Refused, match="room"):
        device.memset_async(keys.data_ptr() + keys.nbytes - 64, room, 0, count, STREAM_HANDLE)


def test_a_memset_into_padded_tiles_is_refused(device):
    keys = tiled((16, 4, 24, 16))
    with pytest.raises(Refused, match="by logical address"):
        device.memset_async(keys.data_ptr(), 64, 0, 64, STREAM_HANDLE)
