import itertools
import sys

import pytest

import kvscrub
from kvscrub.ascend.conformance.tiled_caches import tiled
from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.runner import adapter_for
from tests.ascend.engine import ATTENTION, IS_V1, Engine, dense, hybrid, mtp
from tests.ascend.npu_model import memory
from tests.ascend.npu_model.runtime import Fault

pytestmark = pytest.mark.npu_model("310P")

ALL_BY_ADDRESS = {"attention": "all", "attention_write": "memset"}


@pytest.fixture
def no_acl(vllm_ascend, monkeypatch):
    monkeypatch.setitem(sys.modules, "acl", None)


def break_both_writes(device, after=0):
    device.faults.update(memcpy_async=Fault(), memset_async=Fault(after=after))


def stop_short(address, count):
    """A write that is right for a little scratch memory, and too short for a block."""
    return address, min(count, 4096)


def test_a_block_is_cleared_only_in_the_group_that_received_it(start):
    engine = start(hybrid())
    report = engine.serve()
    assert report.stale | report.cleared_for_others == set()
    assert engine.zeroer_details == ALL_BY_ADDRESS | {"zeros_from": "device"}
    # Recurrent state takes `zero_`, and vllm-ascend's worker has turned `jit_compile` off.
    calls = {call for step in report.steps for call in step.calls}
    assert "tensor write" in calls
    assert calls.isdisjoint({"compilation", "host allocation", "memset"})

    sizes = [sum(blocks[0].numel() for blocks in group.values()) for group in engine.blocks()]
    assert engine.status["bytes_cleared"] == sum(
        size * len(ids)
        for step in report.steps
        for size, ids in zip(sizes, step.received, strict=True)
    )


def test_attention_never_takes_more_writes_than_vllm_ascends_zeroer(start, device):
    engine = start(hybrid(), **mtp(2))
    stock = engine.stock_zeroer()
    groups = engine.attention_groups
    for block_ids in ([3], [1, 2, 3, 4, 5], [9, 2, 3, 7, 8, 4], [1, 3, 5, 7]):
        # The target's and the drafter's blocks take turns, as in a step of many decodes.
        listed = StepIds(block_ids)
        listed.groups = {block_id: groups[block_id % len(groups)] for block_id in block_ids}
        engine.poison()
        with device.counting() as ours:
            engine.zeroer.zero_block_ids(listed)
        for index, group in enumerate(engine.blocks()):
            received = {block_id for block_id in block_ids if listed.groups[block_id] == index}
            for blocks in group.values():
                cleared = {i for i in range(1, len(blocks)) if not blocks[i].any()}
                assert received <= cleared <= set(block_ids if index in groups else ())
        with device.counting() as theirs:
            stock.zero_block_ids(block_ids)
        assert ours.keys() == {"device copy", "DMA task", "stream read"}
        assert ours["device copy"] <= theirs["tensor write" if IS_V1 else "memset"]


@pytest.mark.parametrize(("config", "options"), [(dense, {}), (hybrid, mtp(1))])
def test_needed_leaves_attention_and_says_so(start, warnings, config, options):
    engine = start(config(), {"ASCEND_ATTENTION": " Needed "}, **options)
    stale = engine.serve().stale
    assert stale
    assert all(name.endswith("self_attn.attn") for name in stale)

    limit = "attention blocks are not cleared, because KVSCRUB_ASCEND_ATTENTION=needed"
    assert (engine.status["protected"], engine.status["limits"]) == (False, [limit])
    assert warnings == [f"kvscrub protects this engine only in part: {limit}."]


@pytest.mark.parametrize("setting", ["needed", "auto"])
def test_two_draft_tokens_are_always_cleared_for(start, no_acl, setting):
    engine = start(hybrid(), {"ASCEND_ATTENTION": setting}, **mtp(2))
    assert engine.serve().stale == set()
    assert engine.status["protected"]
    assert engine.zeroer_details == {"attention": "needed", "attention_write": "slices"}


def test_auto_knows_at_start_up_that_both_writes_fail(start, device, warnings):
    break_both_writes(device)
    engine = start(hybrid())
    (warning,) = warnings
    assert "only in part" in warning
    assert "failed with error 507899" in warning
    assert not engine.status["protected"]
    assert engine.serve().stale == {ATTENTION}


def test_auto_finishes_the_step_in_which_both_writes_fail_and_then_says_so(start, device, warnings):
    engine = start(hybrid())
    assert engine.serve([40]).stale == set()
    assert engine.status["protected"]

    device.faults["memcpy_async"] = Fault(after=1)
    assert engine.serve([40]).stale == set()
    assert engine.status["protected"]
    assert engine.zeroer_details == ALL_BY_ADDRESS | {"zeros_from": "host"}

    break_both_writes(device, after=1)
    assert engine.serve([40]).stale == set()
    assert not engine.status["protected"]
    assert "failed with error 507899" in engine.status["limits"][0]
    assert engine.zeroer_details == {"attention": "needed", "attention_write": "slices"}

    afterwards = engine.serve()
    assert afterwards.stale == {ATTENTION}
    assert not any(step.calls["conversion"] for step in afterwards.steps)
    assert ["only in part" in warning for warning in warnings] == [False, False, True]


def test_all_goes_on_with_slices_when_both_writes_fail(start, device, warnings):
    engine = start(hybrid(), {"ASCEND_ATTENTION": "all"})
    break_both_writes(device, after=5)
    report = engine.serve()

    assert (report.stale, report.damaged) == (set(), set())
    assert engine.status["protected"]
    assert engine.zeroer_details == {"attention": "all", "attention_write": "slices"}
    assert ["very slow" in warning for warning in warnings] == [False, True]


@pytest.mark.skipif(IS_V1, reason="V1 passes every step's ids on")
def test_a_renamed_gate_on_the_steps_ids_is_a_missing_hook(start, monkeypatch):
    from vllm_ascend._310p.worker.v2.model_runner import NPUModelRunner310V2

    engine, gate = start(dense()), "_needs_kv_cache_zeroing_310p"
    with monkeypatch.context() as patches:
        patches.delitem(vars(engine.runner), gate)
        patches.delattr(NPUModelRunner310V2, gate)
        with pytest.raises(RuntimeError, match=rf"it has no \w+\.{gate}"):
            adapter_for(engine.runner).install(engine.zeroer)


def test_strict_mode_stops_the_engine_when_both_writes_fail(start, device):
    engine = start(hybrid(), {"STRICT": "on"})
    assert engine.serve([40]).stale == set()
    break_both_writes(device, after=1)
    with pytest.raises(RuntimeError, match=r"KVSCRUB_STRICT is on.*failed with error 507899"):
        engine.serve()


@pytest.mark.parametrize(
    ("mode", "writes_until_error", "cause"),
    [
        ("free", None, "in the self-test, block"),
        # The probe, then four tensors for the null block and for the self-test's first clear.
        pytest.param("allocate", 9, "gone", marks=pytest.mark.slow),
    ],
    ids=["wrong", "wrong and then failing"],
)
def test_the_self_test_chooses_the_memset_and_repairs_the_cache(
    start, device, warnings, after_allocation, monkeypatch, mode, writes_until_error, cause
):
    def faulty_copy(address, count):
        if next(writes) == writes_until_error:
            raise OSError("gone")
        for cache in caches:
            # Far from the blocks that the self-test puts back.
            memory.on_host(cache)[:4] = 1
        return stop_short(address, count)

    def find_caches(runner):
        caches.extend(runner.compilation_config.static_forward_context[ATTENTION].kv_cache)

    writes, caches = itertools.count(), []
    after_allocation(find_caches)
    monkeypatch.setattr(Engine, "poison", lambda engine: None)
    device.faults["memcpy_async"] = Fault(faulty_copy)
    engine = start(dense(), {"MODE": mode, "STRICT": "on"})

    assert engine.zeroer_details == ALL_BY_ADDRESS | {"zeros_from": "host"}
    (warning,) = warnings
    assert cause in warning
    clean = slice(None) if mode == "free" else 0
    assert not any(blocks[clean].any() for blocks in engine.blocks()[0].values())

    # The zeroer for new tensors has no self-test, so it must keep that choice.
    layer = engine.layers[ATTENTION]
    with kvscrub.empty_cache(engine.llm):
        layer.kv_cache = tuple(tiled(cache.shape) for cache in layer.kv_cache)
    assert engine.serve([40, 300]).stale == set()


@pytest.mark.parametrize(
    "copy_fault",
    [Fault(stop_short), pytest.param(Fault(), marks=pytest.mark.slow)],
    ids=["after the copy", "alone"],
)
def test_a_wrong_memset_stops_start_up(start, device, copy_fault):
    device.faults.update(memcpy_async=copy_fault, memset_async=Fault(stop_short))
    with pytest.raises(RuntimeError, match=r"self-test failed .*attn was not zero"):
        start(dense())
