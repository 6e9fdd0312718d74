"""What only a GPU can show: streams, graphs, compilation and the limits of a launch."""

import random
from array import array

import pytest
import torch

from kvscrub import CacheView, KVScrubError, create_zeroer
from kvscrub.adapters.checksums import Part
from kvscrub.adapters.layout import plan_layout

pytestmark = pytest.mark.cuda
both_back_ends = pytest.mark.parametrize("backend", ["cuda", "torch"])

STALL_CYCLES = 4_000_000_000


def ones(*shape):
    return torch.ones(shape, dtype=torch.uint8, device="cuda")


def zeroed_rows(cache):
    assert torch.equal(cache.amax(1), cache.amin(1)), "a row is cleared in part"
    return (cache.amax(1) == 0).nonzero().flatten().tolist()


@both_back_ends
def test_calls_behind_a_stalled_stream_neither_wait_nor_mix_their_ids(backend):
    cache = ones(40_000, 64)
    zeroer = create_zeroer(cache, len(cache), backend)
    zeroer.warmup()
    unused = random.Random(0).sample(range(len(cache)), len(cache))
    calls = [[unused.pop() for _ in range(count)] for count in [1, 33, 32, 700] * 25]

    stall_ended = torch.cuda.Event()
    torch.cuda._sleep(STALL_CYCLES)
    stall_ended.record()
    for block_ids in calls:
        zeroer.zero_block_ids(block_ids)
    assert not stall_ended.query()
    assert zeroed_rows(cache) == sorted(block_id for call in calls for block_id in call)


@both_back_ends
@pytest.mark.parametrize("count", [1, 100])
def test_work_goes_on_the_current_stream(backend, count):
    cache = ones(200, 64)
    zeroer = create_zeroer(cache, 200, backend)
    zeroer.warmup()
    cache.fill_(2)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL_CYCLES // 10)
        cache.fill_(3)
        zeroer.zero_block_ids(range(count))
    torch.cuda.synchronize()
    assert zeroed_rows(cache) == list(range(count))


def test_closing_does_not_pull_the_table_from_under_a_queued_kernel():
    cache, bystander = ones(4, 64), ones(4, 64)
    zeroer = create_zeroer(cache, 4)
    zeroer.warmup()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL_CYCLES // 10)
        zeroer.zero_block_ids([1])
    zeroer.close()
    successor = create_zeroer(bystander, 4)
    torch.cuda.synchronize()
    assert (zeroed_rows(cache), successor.dirty_block_ids()) == ([1], [0, 1, 2, 3])


@both_back_ends
def test_under_capture_only_clear_all_runs(backend):
    cache = ones(4, 64)
    zeroer = create_zeroer(cache, 4, backend)
    zeroer.warmup()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(KVScrubError, match="zero_block_ids cannot run under graph capture"):
            zeroer.zero_block_ids([1])
        with pytest.raises(KVScrubError, match="dirty_block_ids cannot run under graph capture"):
            zeroer.dirty_block_ids()
        with pytest.raises(KVScrubError, match="checksum_blocks cannot run under graph capture"):
            zeroer.checksum_blocks([1])
        zeroer.clear_all()
    assert zeroed_rows(cache) == []
    graph.replay()
    assert zeroed_rows(cache) == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [1, 32, 33, 4096])
def test_one_launch_clears_all_layers(count):
    zeroer = create_zeroer([ones(4096, 64 + layer) for layer in range(20)], 4096)
    zeroer.warmup()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        zeroer.zero_block_ids(range(count))
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert launches == (
        ["zero_inline_blocks"] if count <= 32 else ["fetch_ids", "zero_listed_blocks"]
    )


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "through-dispatcher"])
def test_nothing_compiles_after_warmup(request, monkeypatch, recwarn, direct):
    import triton

    from kvscrub.cuda import launcher, zeroer

    def changed_interface(compiled, num_arguments, constants):
        return lambda: None

    if not direct:
        monkeypatch.setattr(launcher, "_bypass_dispatcher", changed_interface)
    for kernel in zeroer.KERNELS:
        kernel.device_caches.clear()
    launcher.compile_once.cache_clear()
    request.addfinalizer(launcher.compile_once.cache_clear)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event)
    )
    cache = ones(5000, 48)
    warm = create_zeroer(cache, 5000)
    warm.warmup()
    assert len(compiled) == len(zeroer.KERNELS)
    assert any("cannot launch" in str(warning.message) for warning in recwarn) != direct

    for count in (1, 2, 16, 17, 33, 4096):
        warm.zero_block_ids(range(count))
        assert warm.dirty_block_ids() == list(range(count, 5000))
    warm.clear_all()
    create_zeroer(CacheView(cache, rows_per_block=1), 17).zero_block_ids([16])
    assert len(compiled) == len(zeroer.KERNELS)


@both_back_ends
def test_more_ids_than_a_grid_axis_holds(backend):
    cache = ones(140_003, 32)
    zeroer = create_zeroer(cache[:-1], 140_002, backend)
    block_ids = list(range(1, 140_002, 2))
    zeroer.zero_block_ids(block_ids)
    assert zeroed_rows(cache) == block_ids
    assert zeroer.dirty_block_ids() == list(range(0, 140_002, 2))
    zeroer.clear_all()
    assert zeroed_rows(cache) == list(range(140_002))


@both_back_ends
def test_no_call_allocates_in_proportion_to_the_bytes(backend):
    zeroer = create_zeroer(ones(256, 1 << 20), 256, backend)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    zeroer.zero_block_ids(range(200))
    assert len(zeroer.dirty_block_ids()) == 56
    zeroer.clear_all()
    assert torch.cuda.max_memory_allocated() - before < 1 << 20


def test_tensors_and_ids_on_the_wrong_device_are_refused():
    with pytest.raises(ValueError, match=r"caches\[1\] is on cpu but caches\[0\] is on cuda"):
        create_zeroer([ones(4, 8), torch.ones(4, 8)], 4)
    with pytest.raises(ValueError, match="block ids must be on the CPU"):
        create_zeroer(ones(4, 8), 4).zero_block_ids(torch.tensor([1], device="cuda"))


def test_a_move_is_refused_under_capture_and_followed_after_it():
    cache = ones(4, 64)
    zeroer = create_zeroer(cache, 4)
    zeroer.warmup()
    cache.data = ones(4, 64)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        cache.add_(0)
        with pytest.raises(KVScrubError, match="call warmup before the capture"):
            zeroer.clear_all()
    zeroer.warmup()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        zeroer.clear_all()
    graph.replay()
    assert zeroed_rows(cache) == [0, 1, 2, 3]


def test_calls_of_2_to_the_31_programs():
    """Each byte of the view is a range of its own, and so takes a program. It needs 4 GiB."""
    blocks, ranges = 1 << 16, 1 << 15
    memory = ones(blocks, ranges, 2)
    view, gaps = memory.unbind(2)
    zeroer = create_zeroer(view, blocks)
    assert zeroer.dirty_block_ids() == list(range(blocks))
    for clear in (zeroer.clear_all, lambda: zeroer.zero_block_ids(range(blocks))):
        memory.fill_(1)
        clear()
        assert (view.amax().item(), gaps.amin().item()) == (0, 1)


@both_back_ends
def test_reads_behind_a_stalled_stream_do_not_wait_and_see_the_bytes_of_their_turn(backend):
    cache = ones(600, 64)
    zeroer = create_zeroer(cache, 600, backend)
    reader = zeroer.reader_class({0: [Part(plan_layout(cache, 600))]}, cache.device)
    zeroer.warmup()
    stall_ended, counts, waits = torch.cuda.Event(), [9, 600, 40] * 3, []

    with torch.cuda.stream(torch.cuda.Stream()):
        # CUDA waits for the device when it first loads a kernel or allocates memory.
        for wait in [reader.start({0: array("I", range(count))}) for count in counts * 2]:
            full = wait()[0][0]
        torch.cuda._sleep(STALL_CYCLES // 2)
        stall_ended.record()
        for turn, count in enumerate(counts):
            waits.append(reader.start({0: array("I", range(count))}))
            zeroer.zero_block_ids([turn])
    assert not stall_ended.query()
    for turn, (count, wait) in enumerate(zip(counts, waits, strict=True)):
        assert wait()[0].tolist() == [0] * turn + [full] * (count - turn)


@pytest.mark.parametrize("width", [1024, 2048, 18_432, 1001])
def test_one_launch_reads_all_layers_and_agrees_with_the_host(width):
    layers = torch.randint(256, (3, 70_000 if width == 1024 else 50, width), dtype=torch.uint8)
    block_ids = range(layers.shape[1])
    zeroer = create_zeroer([layer.cuda() for layer in layers], len(block_ids))
    zeroer.checksum_blocks([0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        found = zeroer.checksum_blocks(block_ids)
    on_device = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert [name for name in on_device if not name.startswith("Memcpy")] == ["read_blocks"]
    on_host = create_zeroer([layer.clone() for layer in layers], len(block_ids))
    assert found.cpu().equal(on_host.checksum_blocks(block_ids))
