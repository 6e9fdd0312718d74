"""The graphs that compute and check logits. Only their kernels can run without a GPU."""

import pytest
import torch

from kvscrub.cuda import logits_graphs
from kvscrub.cuda.logits import CudaLogitsGuard
from kvscrub.cuda.logits_kernel import HALF_WORDS_PER_PROGRAM, replace_nan_logits, set_graph_inputs
from tests.cuda.test_grids import needs_interpreter

HIDDEN, VOCABULARY = 520, 128_000
on_each_device = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=needs_interpreter), pytest.param("cuda", marks=pytest.mark.cuda)],
)


@on_each_device
@pytest.mark.parametrize("count", [0, 1, HALF_WORDS_PER_PROGRAM + 1])
def test_just_the_inputs_are_set(device, count):
    """The launch that compiles the kernel has a count of 0, and no addresses."""
    source = torch.arange(1, 2000, dtype=torch.int16, device=device)
    target, flags = torch.zeros_like(source), torch.zeros(2, dtype=torch.int64, device=device)
    set_graph_inputs[2,](source.data_ptr(), count, 1 << 40, target.data_ptr(), flags.data_ptr())
    assert target.tolist() == source.tolist()[:count] + [0] * (len(source) - count)
    assert flags.tolist() == [1 << 40 if count else 0, 0]


@on_each_device
def test_the_check_can_look_up_where_its_flags_go(device):
    logits = torch.tensor([[1, 2], [3, torch.nan]], device=device)
    flags = torch.zeros(2, dtype=torch.uint8, device=device)
    address = torch.tensor([flags.data_ptr()], device=device)
    arguments = logits.data_ptr(), address.data_ptr(), 8, 8, 0x7F80_0000
    replace_nan_logits[2, 1](*arguments, WIDE=True, RAGGED=True, INDIRECT=True)
    assert (logits.tolist(), flags.tolist()) == ([[1, 2], [3, 0]], [0, 1])


def random_on_gpu(rows, dtype=torch.bfloat16):
    return torch.randn(rows, HIDDEN, dtype=dtype, device="cuda:0")


def capture(rows, dtype=torch.bfloat16, vocabulary=VOCABULARY):
    """Like vLLM's, these logits are a slice of a padded vocabulary."""
    weight = random_on_gpu(VOCABULARY, dtype)

    def compute(hidden_states):
        return torch.nn.functional.linear(hidden_states, weight)[:, :vocabulary]

    return CudaLogitsGuard(weight.device).capture(compute, random_on_gpu(rows, dtype)), compute


@pytest.mark.cuda
@pytest.mark.parametrize("vocabulary", [VOCABULARY, VOCABULARY - 3])
@pytest.mark.parametrize(
    ("dtype", "most_rows"), [(torch.bfloat16, 256), (torch.float16, 256), (torch.float32, 131)]
)
def test_every_size_gives_the_very_same_logits_and_flags_its_last_row(dtype, most_rows, vocabulary):
    graphs, compute = capture(300, dtype, vocabulary)
    assert graphs.most_rows == most_rows
    for rows in range(1, most_rows + 1):
        hidden_states = random_on_gpu(rows, dtype)
        hidden_states[-1, -1] = torch.nan if rows % 2 else 1
        logits, flags = graphs.replay(hidden_states)
        assert torch.equal(logits, compute(hidden_states).nan_to_num(0))
        assert flags.tolist() == [0] * (rows - 1) + [rows % 2]


@pytest.mark.cuda
def test_steps_in_flight_have_their_own_flags_and_nothing_waits():
    graphs, _ = capture(3)
    steps = [random_on_gpu(3) for _ in range(4)]
    steps[1][0] = steps[2][2] = torch.nan
    graphs.replay(steps[0])
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)
    flags = [graphs.replay(step)[1] for step in steps]
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert [one.tolist() for one in flags] == [[0, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]]


@pytest.mark.cuda
def test_other_hidden_states_are_refused():
    graphs, _ = capture(2)
    others = [random_on_gpu(3), random_on_gpu(0), random_on_gpu(4)[::2], random_on_gpu(2).half()]
    assert [graphs.replay(one) for one in others] == [None] * len(others)


@pytest.mark.cuda
def test_nothing_is_captured_when_memory_is_short(monkeypatch):
    monkeypatch.setattr("kvscrub.cuda.logits.LEAST_FREE_BYTES", 1 << 50)
    assert capture(2)[0] is None


@pytest.mark.cuda
def test_the_graphs_share_one_buffer_that_nothing_else_is_given():
    graphs, compute = capture(1)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    graphs = CudaLogitsGuard(torch.device("cuda", 0)).capture(compute, random_on_gpu(256))
    torch.cuda.empty_cache()
    workspace_and_rounding = 40 << 20
    added = torch.cuda.memory_reserved() - before
    assert 256 * VOCABULARY * 2 <= added < logits_graphs.MOST_LOGITS_BYTES + workspace_and_rounding

    others = [torch.ones(VOCABULARY << power, device="cuda") for power in range(8)]
    for rows in (256, 1):
        graphs.replay(random_on_gpu(rows))
    assert all(one.eq(1).all() for one in others)
