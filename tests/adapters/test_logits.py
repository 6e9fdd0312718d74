"""Each back end's logits guard, against plain torch on the host."""

import pytest
import torch

from kvscrub.adapters.selection import backend_for

ROWS = 5
# The last is longer than a kernel's tile.
VOCABULARIES = [1, 1001, 8200]


@pytest.fixture
def guard(target):
    device = torch.empty(0, device=target.device).device
    return backend_for(device, target.backend).load_logits_guard()(device)


def logits_in_padding(target, dtype, vocabulary, offset):
    """Returns a tensor that is NaN around the logits in it, and what the guard should leave."""
    if target.device == "npu" and dtype is torch.bfloat16:
        pytest.skip("a 310P has no bfloat16")
    padded = torch.full((ROWS, vocabulary + 8), torch.nan, dtype=dtype)
    logits = padded[:, offset : offset + vocabulary].normal_()
    logits[0, 0], logits[0, -1] = torch.finfo(dtype).max, -torch.inf
    expected = padded.clone()
    for row, columns, value in [
        (1, -1, torch.nan),
        (2, 0, torch.inf),
        (4, slice(None), -torch.nan),
    ]:
        logits[row, columns] = value
        expected[:, offset : offset + vocabulary][row, columns] = 0
    return padded.to(target.device), expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("offset", [0, 3])
def test_just_the_nans_are_replaced_and_their_rows_flagged(
    target, guard, dtype, vocabulary, offset
):
    padded, expected = logits_in_padding(target, dtype, vocabulary, offset)
    logits = padded[:, offset : offset + vocabulary]
    flags, flags_afterwards = (guard.replace_and_flag_nans(logits) for _ in range(2))
    torch.testing.assert_close(padded.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert flags.tolist() == [False, True, True, False, True]
    assert not any(flags_afterwards)


def test_transposed_logits_and_none_at_all(target, guard):
    logits = torch.tensor([[1.0, torch.nan], [2.0, 3.0]]).to(target.device).T
    flags, no_flags = guard.replace_and_flag_nans(logits), guard.replace_and_flag_nans(logits[:0])
    assert logits.tolist() == [[1, 2], [0, 3]]
    assert (flags.tolist(), no_flags.tolist()) == ([False, True], [])


def test_the_caller_need_not_be_in_inference_mode(target, guard):
    with torch.inference_mode():
        logits = torch.tensor([[1.0, 2.0], [torch.nan, 3.0]]).to(target.device)
    flags = guard.replace_and_flag_nans(logits)
    assert logits.tolist() == [[1, 2], [0, 3]]
    assert flags.tolist() == [False, True]


def test_a_flag_does_not_come_back_in_a_later_call(target, guard):
    logits = torch.full((1, 8), torch.nan).to(target.device)
    guard.replace_and_flag_nans(logits)
    for _ in range(70):
        logits.cpu()
        flags = guard.replace_and_flag_nans(logits)
        logits.cpu()
        assert not any(flags)


def test_the_launch_that_compiles_the_kernel_touches_no_memory(target):
    """All its other arguments are 0, as its address is outside this test."""
    if target.backend != "cuda":
        pytest.skip("this back end has no kernel")
    from kvscrub.cuda.logits_kernel import replace_nan_logits

    memory = torch.ones(1 << 13, dtype=torch.int16, device=target.device)
    replace_nan_logits[1, 1](memory.data_ptr(), 0, 0, 0, 0, False, False, False)
    assert memory.all()


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["cuda", "torch"])
def test_a_graph_can_capture_the_replacement_and_flagging_does_not_wait(backend):
    device = torch.device("cuda", 0)
    guard = backend_for(device, backend).load_logits_guard()(device)
    logits, graph = torch.ones(128, 128_000, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        guard.replace_nans(logits)
    logits[3] = torch.nan
    graph.replay()
    assert logits.sum(1).tolist() == [0 if row == 3 else 128_000 for row in range(128)]

    guard.replace_and_flag_nans(logits)
    logits[127, -1] = torch.nan
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)
    flags = guard.replace_and_flag_nans(logits)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert flags.tolist() == [False] * 127 + [True]
