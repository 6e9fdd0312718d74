import sys

import pytest

from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.runner import adapter_for
from tests.ascend.engine import ATTENTION, IS_0_23, dense, hybrid, mtp

pytestmark = pytest.mark.npu_model("310P")


@pytest.fixture
def no_acl(vllm_ascend, monkeypatch):
    monkeypatch.setitem(sys.modules, "acl", None)


def test_a_block_is_cleared_only_in_the_group_that_received_it(start):
    engine = start(hybrid())
    report = engine.serve()
    assert report.stale | report.cleared_for_others == set()
    assert engine.status["details"] == {"attention": "all", "attention_write": "memset"}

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
        assert ours.keys() == {"memset", "stream read"}
        assert ours["memset"] <= theirs["tensor write" if IS_0_23 else "memset"]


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
    assert engine.status["details"] == {"attention": "needed", "attention_write": "slices"}


def test_auto_knows_at_start_up_that_the_memset_fails(start, device, warnings):
    device.memsets_until_failure = 0
    engine = start(hybrid())
    (warning,) = warnings
    assert "only in part" in warning
    assert "failed with error 507899" in warning
    assert not engine.status["protected"]
    assert engine.serve().stale == {ATTENTION}


def test_auto_finishes_the_step_in_which_the_memset_fails_and_then_says_so(start, device, warnings):
    engine = start(hybrid())
    assert engine.serve([40]).stale == set()
    assert engine.status["protected"]

    device.memsets_until_failure = 1
    assert engine.serve([40]).stale == set()
    assert not engine.status["protected"]
    assert "failed with error 507899" in engine.status["limits"][0]
    assert engine.status["details"] == {"attention": "needed", "attention_write": "slices"}

    afterwards = engine.serve()
    assert afterwards.stale == {ATTENTION}
    assert not any(step.calls["conversion"] for step in afterwards.steps)
    assert ["only in part" in warning for warning in warnings] == [False, True]


def test_all_goes_on_with_slices_when_the_memset_fails(start, device, warnings):
    engine = start(hybrid(), {"ASCEND_ATTENTION": "all"})
    device.memsets_until_failure = 5
    report = engine.serve()

    assert (report.stale, report.damaged) == (set(), set())
    assert engine.status["protected"]
    assert engine.status["details"] == {"attention": "all", "attention_write": "slices"}
    (warning,) = warnings
    assert "very slow" in warning


@pytest.mark.skipif(IS_0_23, reason="0.23 passes every step's ids on")
def test_a_renamed_gate_on_the_steps_ids_is_a_missing_hook(start, monkeypatch):
    from vllm_ascend._310p.worker.v2.model_runner import NPUModelRunner310V2

    engine, gate = start(dense()), "_needs_kv_cache_zeroing_310p"
    with monkeypatch.context() as patches:
        patches.delitem(vars(engine.runner), gate)
        patches.delattr(NPUModelRunner310V2, gate)
        with pytest.raises(RuntimeError, match=rf"it has no \w+\.{gate}"):
            adapter_for(engine.runner).install(engine.zeroer)


def test_strict_mode_stops_the_engine_when_the_memset_fails(start, device):
    engine = start(hybrid(), {"STRICT": "on"})
    assert engine.serve([40]).stale == set()
    device.memsets_until_failure = 1
    with pytest.raises(RuntimeError, match=r"KVSCRUB_STRICT is on.*failed with error 507899"):
        engine.serve()


def test_the_self_test_finds_a_memset_that_misses_its_block(start, monkeypatch):
    from kvscrub.ascend.memset import MemsetZeroer

    memset = MemsetZeroer._memset
    monkeypatch.setattr(
        MemsetZeroer, "_memset", lambda self, tensor, offset, *rest: memset(self, tensor, 0, *rest)
    )
    with pytest.raises(RuntimeError, match=rf"self-test failed .* {ATTENTION} was not zero"):
        start(hybrid())
