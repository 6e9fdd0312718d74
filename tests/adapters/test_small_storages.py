"""A tensor keeps its shape when its storage is resized, and so can reach past its memory."""

import pytest
import torch

from kvscrub import CacheView, KVScrubError, clear_stale_decode_states, create_zeroer


def with_storage_of(size, tensor):
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    ("make_view", "block_dim", "needed"),
    [
        (lambda memory: memory, 0, 128),
        (lambda memory: memory.T, 1, 128),
        (lambda memory: memory[:, 2:5], 0, 116),
        (lambda memory: memory[:, None, :1].expand(4, 1000, 1), 0, 100),
    ],
    ids=["dense", "transposed", "offset", "expanded"],
)
def test_a_view_needs_memory_up_to_its_last_byte(make_view, block_dim, needed):
    view = CacheView(make_view(torch.ones(4, 8)), block_dim)
    with_storage_of(needed, view.tensor)
    assert create_zeroer(view, 4).dirty_block_ids() == [0, 1, 2, 3]
    with_storage_of(needed - 1, view.tensor)
    with pytest.raises(KVScrubError, match=f"needs {needed} bytes .* which has {needed - 1}"):
        create_zeroer(view, 4)


def test_spare_rows_need_no_memory():
    cache = torch.ones(8, 4)
    used = with_storage_of(64, cache[:4])
    create_zeroer(CacheView(cache, rows_per_block=1), 4).zero_block_ids([3])
    assert used.sum(1).tolist() == [4, 4, 4, 0]


@pytest.mark.parametrize("name", ["has_initial_states", "indices"])
def test_a_mask_and_its_indices_need_their_memory(target, name):
    if target.device == "npu":
        pytest.skip("resizing a storage has not been tried on an NPU")
    state = torch.ones(4, 8, device=target.device)
    rows = {"has_initial_states": torch.tensor([False, False]), "indices": torch.tensor([1, 2])}
    rows = {key: tensor.to(target.device) for key, tensor in rows.items()}
    with_storage_of(rows[name].itemsize, rows[name])
    with pytest.raises(KVScrubError, match=f"{name} needs"):
        target.zeroer(state, 4).clear_stale_states(*rows.values())
    with pytest.raises(KVScrubError, match=f"{name} needs"):
        clear_stale_decode_states(*rows.values(), state, backend=target.backend)
    assert state.all()


def test_a_tensor_of_ids_must_be_dense_and_have_its_memory():
    cache = torch.ones(4, 8)
    for block_ids in with_storage_of(8, torch.tensor([1, 2])), torch.tensor([1, 2]).to_sparse():
        with pytest.raises(KVScrubError, match="the tensor of block ids"):
            create_zeroer(cache, 4).zero_block_ids(block_ids)
    assert cache.all()


def test_a_layers_state_must_be_dense():
    rows = torch.tensor([False]), torch.tensor([1])
    with pytest.raises(KVScrubError, match=r"states\[0\] must be a dense tensor"):
        clear_stale_decode_states(*rows, torch.ones(4, 8).to_sparse())
