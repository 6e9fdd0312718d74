"""The bench's work, at a size that takes moments. No test here looks at a speed."""

from array import array

import pytest
import torch

from kvscrub.adapters.torch_backend import TorchZeroer
from kvscrub.commands.bench import blocks, timing
from kvscrub.commands.bench.comparison import Bench, WrongBytesError
from kvscrub.commands.bench.geometries import GEOMETRIES, Geometry
from kvscrub.commands.bench.report import render_comparisons
from kvscrub.commands.bench.set_up import time_set_up
from kvscrub.commands.bench.states import States, time_states
from kvscrub.commands.installation import describe_machine
from tests.engines.releases import RELEASE

CPU = Bench(torch.device("cpu"), "torch", memory=1 << 20, calls=2)
SPLIT = Geometry("split", (64, 64), 8, (3,), rows_per_block=2)
PACKED = Geometry("packed", (64, 32), 8, (1,), is_packed=True)
STATES = States(layers=2, slots=8, batch=4, heads=4, head_size=8, new_rows=(0, 3))


@pytest.fixture
def without_vllm(monkeypatch):
    monkeypatch.setattr(blocks, "version_of", lambda name: None)


def time_beside_vllm(device, backend):
    bench = Bench(torch.zeros(0, device=device).device, backend, CPU.memory, calls=3)
    return [
        comparison
        for comparison in blocks.time_blocks(bench, [SPLIT, PACKED])
        if comparison["work"] == "zero_block_ids"
    ]


@pytest.mark.hooks
def test_the_peer_is_the_installed_vllms_zeroer(host):
    split, packed = host.run(time_beside_vllm, "cuda" if host.has_gpu else "cpu", "cuda")
    assert list(split["timings"]) == ["kvscrub", "vLLM", "slice loop", "plain fill"]
    assert (split["case"], split["bytes"]) == ("split, 3 ids of 8", 3 * 2 * 128)
    assert (split["timings"]["kvscrub"]["device_us"] is not None) == host.has_gpu
    # Older releases take a page's stride for its length.
    assert packed["not_run"] == (
        {} if RELEASE > (0, 27) else {"vLLM": "it cleared the wrong bytes"}
    )


def test_a_clear_that_runs_into_the_next_block_is_caught_on_any_draw(monkeypatch, without_vllm):
    zero = TorchZeroer._zero_blocks

    def overrun(zeroer, ids):
        zero(zeroer, ids + array("I", [min(ids[0] + 1, PACKED.num_blocks - 1)]))

    monkeypatch.setattr(TorchZeroer, "_zero_blocks", overrun)
    monkeypatch.setattr(blocks.random, "sample", lambda ids, count: list(ids[-count:]))
    with pytest.raises(WrongBytesError, match="zero_block_ids"):
        list(blocks.time_blocks(CPU, [PACKED]))


@pytest.mark.hooks
def test_on_the_cpu_the_peer_is_vllms_cpu_zeroer_if_it_has_one(cpu_host):
    split, _ = cpu_host.run(time_beside_vllm, "cpu", "torch")
    absent = {"vLLM": "this release has no zeroer class for a cpu device"}
    assert split["not_run"] == ({} if RELEASE >= (0, 34) else absent)


def test_every_call_gets_fresh_ids_and_the_bytes_are_checked_first(without_vllm, monkeypatch):
    calls = []
    zero = TorchZeroer._zero_blocks
    monkeypatch.setattr(
        TorchZeroer, "_zero_blocks", lambda self, ids: (calls.append(tuple(ids)), zero(self, ids))
    )
    comparison = next(blocks.time_blocks(CPU, [Geometry("many", (16,), 10_000, (8,))]))
    checked, warm_up, timed = 1, 1, comparison["timings"]["kvscrub"]["calls"]
    assert len(set(calls)) == len(calls) == checked + warm_up + timed


@pytest.mark.parametrize(
    ("method", "wrong", "work"),
    [
        ("_zero_blocks", lambda self, ids: None, "zero_block_ids"),
        ("_zero_blocks", lambda self, ids: self.clear_all(), "zero_block_ids"),
        ("_zero_all_blocks", lambda self: None, "clear_all"),
        ("_flag_dirty_blocks", lambda self: torch.zeros(8), "dirty_block_ids"),
        ("_zero_stale_blocks", lambda self, rows: self.clear_all(), "wrong states"),
    ],
)
def test_wrong_bytes_are_never_timed(without_vllm, monkeypatch, method, wrong, work):
    monkeypatch.setattr(TorchZeroer, method, wrong)
    with pytest.raises(WrongBytesError, match=work):
        [*blocks.time_blocks(CPU, [SPLIT]), *time_states(CPU, STATES)]


def test_what_does_not_fit_shrinks_or_says_so(without_vllm):
    room_for_three_blocks = Bench(CPU.device, "torch", 2 * 3 * SPLIT.bytes_per_block, calls=1)
    comparisons = [
        *blocks.time_blocks(room_for_three_blocks, [SPLIT, GEOMETRIES[0]]),
        *time_states(room_for_three_blocks, STATES),
        *time_set_up(room_for_three_blocks, [1]),
    ]
    assert [(comparison["case"], bool(comparison["timings"])) for comparison in comparisons] == [
        ("split, 3 ids of 3", False),
        ("split, 3 blocks", True),
        ("split, 3 blocks", True),
        ("dense", False),
        ("2 layers", False),
        ("1 layer of 64 rows a block", False),
    ]
    text = render_comparisons(describe_machine(), "torch", comparisons)
    assert text.count("kvscrub: not run; it needs a larger --memory-gib") == 4


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "torch"), pytest.param("cuda:0", "cuda", marks=pytest.mark.cuda)],
)
def test_states_and_set_up(device, backend):
    bench = Bench(torch.device(device), backend, CPU.memory, calls=2)
    none_new, three_new = time_states(bench, STATES)
    assert list(none_new["timings"])[-2:] == ["gather, multiply, scatter", "empty launch"]
    assert (none_new["bytes"], three_new["bytes"]) == (0, 3 * 2 * (3 * 64 * 2 + 4 * 8 * 8 * 4))
    (set_up,) = time_set_up(bench, [1])
    assert bool(set_up["bytes"]) == (backend == "cuda")


def test_implementations_take_turns_in_both_orders():
    order = []
    implementations = {name: lambda name=name: lambda: order.append(name) for name in "ab"}
    timings = timing.time_alternately(implementations, CPU.device, calls=3, num_bytes=0)
    assert "".join(order) == "ab" + "ab" + "ba" + "ab"
    assert (timings["a"]["calls"], timings["a"]["gb_per_s"]) == (3, None)


def test_no_slow_peer_runs_between_the_turns_of_the_two_zeroers():
    order = []
    implementations = {name: lambda name=name: lambda: order.append(name) for name in "abxy"}
    comparison = CPU.compare("work", "case", 0, implementations, alternating=["a", "b"])
    assert "".join(order) == "ab" + "ab" + "ba" + "xxx" + "yyy"
    assert list(comparison["timings"]) == list("abxy")


def test_a_figure_is_the_median_and_half_the_interquartile_range():
    assert timing.figure_of([9, 1, 1000, 3, 5]) == {"median": 5, "spread": 3}
