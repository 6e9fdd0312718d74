"""Long lists of ids reach their own kernel whole, however far the host runs ahead."""

import os
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvscrub import create_zeroer
from kvscrub.cuda import staging, zeroer
from tests.cuda.test_on_gpu import STALL_CYCLES, ones, zeroed_rows

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
on_either = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.skipif(not IS_INTERPRETED, reason="has a GPU")),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
)


@on_either
@pytest.mark.parametrize("count", [33, 2048, 2049, staging.MAX_IDS, staging.MAX_IDS + 1])
def test_a_list_arrives_whole(device, count):
    sender = create_zeroer(torch.ones(4, 16, device=device), 4, "cuda")
    block_ids = list(range(count, 0, -1))
    assert sender._list_on_device(array("I", block_ids))[:count].tolist() == block_ids


@on_either
def test_a_device_that_keeps_up_needs_no_copy_by_torch(monkeypatch, device):
    monkeypatch.delattr(zeroer, "ids_to_device")
    sender = create_zeroer(torch.ones(4, 16, device=device), 4, "cuda")
    for call in range(3 * staging._SLOTS):
        assert sender._list_on_device(array("I", [call] * 33))[32] == call


@pytest.mark.skipif(not IS_INTERPRETED, reason="test_on_gpu.py stalls a real stream")
def test_a_slot_is_left_alone_until_the_device_has_fetched_it(monkeypatch):
    calls = staging._SLOTS + 2
    cache = torch.ones(calls + 1, 16, dtype=torch.uint8)
    late = create_zeroer(cache, len(cache), "cuda")
    launch, queued, copies = late._launch, [], []
    monkeypatch.setattr(late, "_launch", lambda *arguments: queued.append(arguments))

    def copy_that_outlives_the_call(ids, device):
        copies.append(torch.tensor(ids, dtype=torch.int32))
        return copies[-1]

    monkeypatch.setattr(zeroer, "ids_to_device", copy_that_outlives_the_call)
    for block_id in range(calls):
        late.zero_block_ids([block_id] * 33)
    for arguments in queued:
        launch(*arguments)
    assert zeroed_rows(cache) == list(range(calls))


def stalled_streams(count):
    """They all go on at the moment at which the event completes."""
    stall_ended, streams = torch.cuda.Event(), [torch.cuda.Stream() for _ in range(count)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL_CYCLES)
        stall_ended.record()
    for stream in streams:
        stream.wait_event(stall_ended)
    return streams, stall_ended


@pytest.mark.cuda
def test_a_list_outlives_its_zeroer():
    cache = ones(200, 64)
    closed, other = create_zeroer(cache, 200), create_zeroer(ones(200, 64), 200)
    closed.warmup()
    other.warmup()
    (stream,), stall_ended = stalled_streams(1)
    with torch.cuda.stream(stream):
        closed.zero_block_ids(range(100))
    closed.close()
    for _ in range(3 * staging._SLOTS):
        other.zero_block_ids(range(100, 200))
    assert not stall_ended.query()
    torch.cuda.synchronize()
    assert zeroed_rows(cache) == list(range(100))


@pytest.mark.cuda
def test_two_streams_do_not_share_a_list():
    cache = ones(4096, 1 << 18)
    shared = create_zeroer(cache, len(cache))
    shared.warmup()
    streams, stall_ended = stalled_streams(4)
    for call, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            shared.zero_block_ids(range(1000 * call, 1000 * (call + 1)))
    assert not stall_ended.query()
    torch.cuda.synchronize()
    assert zeroed_rows(cache) == list(range(4000))


@pytest.mark.cuda
def test_threads_do_not_mix_their_lists(request):
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-6)
    cache = ones(80_001, 64)
    shared = create_zeroer(cache, len(cache))
    shared.warmup()
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(shared.zero_block_ids, (range(at, at + 40) for at in range(0, 80_000, 40)))
        )
    assert zeroed_rows(cache) == list(range(80_000))
