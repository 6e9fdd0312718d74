"""Clearing stale states on a GPU: graphs, launches, and no wait."""

import gc

import pytest
import torch

import kvscrub
from tests.cuda.test_on_gpu import STALL_CYCLES, ones, zeroed_rows

pytestmark = pytest.mark.cuda


def flags(*values):
    return torch.tensor(values, device="cuda")


def ids(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@pytest.fixture(params=["zeroer", "layer"])
def clearer(request):
    def clearer(*states, backend=None):
        if request.param == "zeroer":
            return kvscrub.create_zeroer(states, len(states[0]), backend).clear_stale_states
        return lambda *rows: kvscrub.clear_stale_decode_states(*rows, *states, backend=backend)

    return clearer


def test_a_graph_follows_the_mask_and_spares_padding_and_live_state(clearer):
    """The capture is the first call, and the graph outlives whatever made it."""
    state, bystander = ones(8, 40_016), ones(8, 40_016)
    mask, indices = flags(False, False, False, False), ids(4, 5, 6, 7)
    clear, graph = clearer(state), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        clear(mask, indices)
    del clear
    gc.collect()
    torch.cuda.synchronize()
    successors = [kvscrub.create_zeroer(bystander, 8) for _ in range(8)]

    for new_mask, new_indices, cleared in [
        ((False, True, True, False), (1, 2, 3, -1), [1]),
        ((True, False, False, False), (1, -1, -1, -1), []),
        ((True, False, True, False), (1, 7, 3, 2), [2, 7]),
    ]:
        state.fill_(1)
        mask.copy_(flags(*new_mask))
        indices.copy_(ids(*new_indices))
        graph.replay()
        assert zeroed_rows(state) == cleared
    assert successors[0].dirty_block_ids() == list(range(8))


def test_a_back_end_that_reads_the_mask_refuses_capture(clearer):
    clear, rows = clearer(ones(8, 64), backend="torch"), (flags(False), ids(1))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        rows[1].add_(0)
        with pytest.raises(kvscrub.KVScrubError, match="cannot clear stale states under graph"):
            clear(*rows)


def test_no_call_waits_for_the_device(clearer):
    first, second = ones(8, 64), ones(8, 96)
    rows = flags(False, True), ids(3, 4)
    clearer(first)(*rows)
    clear, stall_ended = clearer(second), torch.cuda.Event()
    torch.cuda._sleep(STALL_CYCLES)
    stall_ended.record()
    clear(*rows)
    assert not stall_ended.query()
    assert zeroed_rows(second) == [3]


def launches_of(work):
    work()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_one_launch_and_no_copy(compiled):
    layers = [[ones(200, 64), ones(200, 96), ones(200, 4096)] for _ in range(8)]
    zeroer = kvscrub.create_zeroer(layers, 200)
    rows = torch.arange(128, device="cuda") % 2 == 1, torch.arange(128, device="cuda")

    def both():
        zeroer.clear_stale_states(*rows)
        kvscrub.clear_stale_decode_states(*rows, *layers[0])

    work = torch.compile(both, fullgraph=True) if compiled else both
    assert launches_of(work) == ["zero_stale_blocks", "zero_stale_runs"]
    assert zeroed_rows(layers[-1][-1]) == list(range(0, 128, 2))


def test_more_entries_than_a_grid_axis_holds(clearer):
    state = ones(140_000, 32)
    indices = torch.arange(140_000, device="cuda").view(-1, 2)
    clearer(state)(torch.arange(70_000, device="cuda") % 7 != 0, indices)
    assert zeroed_rows(state) == indices[::7].flatten().tolist()
