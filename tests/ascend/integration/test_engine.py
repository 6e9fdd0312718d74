"""Ids travel from a real scheduler, through vllm-ascend's worker and runner, to the bytes."""

import re
from functools import partial
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch

import kvscrub
from kvscrub.commands.check.findings import is_clean
from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.runner import adapter_for
from tests.ascend.engine import IS_V1, NUM_BLOCKS, dense, hybrid, job_on, mtp
from tests.engines.releases import RELEASE, needs_0_35

pytestmark = pytest.mark.npu_model("310P", "A2")


def test_loading_the_plugin_imports_no_runner(vllm_ascend):
    assert "kvscrub.plugin.worker.hooks" in vllm_ascend
    runner = re.compile(r"vllm_ascend\..*\.model_runner|kvscrub\.ascend\.integration\.runner")
    assert not list(filter(runner.match, vllm_ascend))


@pytest.mark.parametrize(
    ("config", "options"),
    [(dense, {}), (hybrid, {}), (hybrid, mtp(1)), (hybrid, mtp(2))],
    ids=["dense", "hybrid", "hybrid with one draft token", "hybrid with two"],
)
def test_every_new_block_is_zero_and_no_other_changes(start, device, config, options):
    engine = start(config(), **options)
    # As vllm-ascend's worker calls it, to build its own zeroer.
    engine.runner._init_kv_zero_meta()
    report = engine.serve()

    assert len(report.handed_out) > NUM_BLOCKS
    assert (report.stale, report.damaged) == (set(), set())
    status = engine.status
    assert (status["protected"], status["limits"]) == (True, [])
    assert status["backend"] == {"310P": "ascend-310p", "A2": "ascend"}[device.soc]
    assert status["blocks_cleared"] == len(report.handed_out)
    assert not any(step.calls["conversion"] for step in report.steps)


def test_without_kvscrub_requests_receive_stale_bytes(start):
    engine = start(hybrid(), {"MODE": "off"})
    assert "model.layers.0.linear_attn" in engine.serve().stale


def test_prefix_hits_and_preempted_requests_keep_their_blocks(start):
    engine = start(dense(), enable_prefix_caching=True, num_gpu_blocks_override=10)
    engine.serve([300])
    again = engine.serve([300])
    crowded = engine.serve([255] * 4, new_tokens=6, seed=1)

    assert (again.prefix_hits, crowded.preemptions > 0) == (256, True)
    assert again.stale | again.damaged | crowded.stale | crowded.damaged == set()


def test_a_hybrids_prefix_hit_keeps_its_state(start):
    mode = {"mamba_cache_mode": "align"} if IS_V1 else {}
    engine = start(hybrid(), enable_prefix_caching=True, **mode)
    first, again = engine.serve([900]), engine.serve([900])
    assert again.prefix_hits
    assert first.stale | first.damaged | again.stale | again.damaged == set()


@pytest.mark.skipif(not IS_V1, reason="0.35 copies state on the step's own stream")
def test_a_clear_waits_for_the_last_steps_state_copy(start, device):
    engine = start(hybrid(), **mtp(2))
    state = engine.blocks()[-1 if 0 in engine.attention_groups else 0].values()
    device.second_stream.extend(partial(blocks[3].fill_, 1) for blocks in state)
    engine.runner._zero_block_ids([3])
    device.wait_for_event()
    assert not any(blocks[3].any() for blocks in state)


def test_a_reset_clears_every_group_and_converts_nothing(start, device):
    engine = start(hybrid(), **mtp(2))
    with device.counting() as calls:
        engine.zeroer.clear_all()
    assert not any(blocks.any() for group in engine.blocks() for blocks in group.values())
    assert not calls["conversion"]


def test_a_layer_that_is_bound_to_new_tensors_is_still_cleared(start):
    engine = start(hybrid())
    layer = engine.layers["model.layers.0.linear_attn"]
    with kvscrub.empty_cache(engine.llm):
        layer.kv_cache = [torch.ones(s.shape, dtype=s.dtype).to("npu") for s in layer.kv_cache]
    report = engine.serve([40, 300])
    assert (report.stale, report.damaged) == (set(), set())
    assert (engine.status["protected"], bool(report.handed_out)) == (True, True)


def test_a_bad_id_stops_the_step_before_any_write(start, device):
    engine = start(hybrid())
    block_ids = StepIds([1, NUM_BLOCKS])
    block_ids.groups = {1: 0, NUM_BLOCKS: 1}
    with device.counting() as calls, pytest.raises(ValueError, match=f"block id {NUM_BLOCKS} "):
        engine.zeroer.zero_block_ids(block_ids)
    assert not calls


def only_in(first, last):
    return pytest.mark.skipif(not first <= RELEASE[1] <= last, reason="no such feature here")


@pytest.mark.parametrize(
    ("path", "feature"),
    [
        pytest.param("runner.enable_hamming_sparse", "Hamming sparse", marks=only_in(23, 24)),
        pytest.param(
            "runner.sparse_kv_offload_manager", "sparse KV offload", marks=only_in(26, 35)
        ),
        pytest.param("runner.kvpp.scheduler", "KVPP", marks=only_in(28, 35)),
    ],
)
def test_it_is_disabled_where_vllm_ascend_keeps_data_elsewhere(
    start, warnings, after_allocation, path, feature
):
    """The features need the device's kernels, so the runner's own switch is set during start-up.

    `MonkeyPatch.setattr` refuses an attribute that the real runner lacks.
    """
    owner, _, switch = path.rpartition(".")
    with pytest.MonkeyPatch.context() as patches:

        def switch_on(runner):
            patches.setattr(attrgetter(owner)(SimpleNamespace(runner=runner)), switch, True)

        after_allocation(switch_on)
        engine = start(dense())

    assert engine.serve([40]).stale
    assert (engine.status["protected"], engine.status["backend"]) == (False, None)
    (warning,) = warnings
    assert feature in warning


@needs_0_35
@pytest.mark.parametrize("name", ["kvpp", "sparse_kv_offload_manager"])
def test_a_renamed_sign_of_danger_is_a_missing_hook(start, monkeypatch, name):
    runner = start(dense()).runner
    with monkeypatch.context() as patches:
        patches.delattr(runner, name)
        with pytest.raises(kvscrub.KVScrubError, match=rf"it has no \w+\.{name}"):
            adapter_for(runner).limits()


@pytest.mark.slow
def test_the_bench_takes_the_hooks_off_and_on(vllm_ascend, device, tmp_path, monkeypatch):
    from kvscrub.commands.bench.program import Load, time_pass
    from kvscrub.commands.check.program import make_tiny_hybrid
    from kvscrub.harness.engine_process import running_engine

    monkeypatch.chdir(tmp_path)
    # The model of the device has no sampler, which a longer answer needs for its stop token.
    load = Load(requests=1, prompt_tokens=4, answer_tokens=1)
    with running_engine(job_on(device, tmp_path), make_tiny_hybrid, print) as llm:
        cleared = []
        for side in ("stock", "kvscrub", "stock", "kvscrub"):
            time_pass(llm, load, side)
            cleared.append(kvscrub.status(llm)[0]["blocks_cleared"])
    assert 0 == cleared[0] < cleared[1] == cleared[2] < cleared[3]


@pytest.mark.parametrize("mode", ["allocate", "off"])
def test_the_checks_engine_runs_on_the_device(vllm_ascend, device, tmp_path, monkeypatch, mode):
    from kvscrub.commands.check import experiment, program

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(experiment, "_PROMPT_LENGTHS", (1,))
    if mode == "off":
        monkeypatch.setenv("KVSCRUB_MODE", mode)
    findings = program.run(job_on(device, tmp_path), print)["findings"]
    assert is_clean(findings) == (mode == "allocate")
    assert bool(findings["poison"]["stale_bytes"]) == (mode == "off")


@pytest.mark.skipif(not IS_V1, reason="0.35 has no draft groups")
@pytest.mark.parametrize("setting", ["auto", "on"])
def test_draft_groups_are_flagged_only_when_asked_for(start, warnings, setting):
    options = mtp(2) | {"enable_prefix_caching": True, "mamba_cache_mode": "align"}
    engine = start(hybrid(), {"DRAFT_GROUPS": setting}, **options)
    groups = engine.scheduler.kv_cache_config.kv_cache_groups
    flagged = [group.layer_names for group in groups if group.is_eagle_group]
    assert flagged == ([["mtp.layers.0.self_attn.attn"]] if setting == "on" else [])
    assert warnings == []


def test_stale_states_are_refused_under_capture(device):
    state = torch.ones(4, 16, dtype=torch.float16).to("npu")
    rows = torch.tensor([False]).to("npu"), torch.tensor([1]).to("npu")
    device.capturing = True
    with pytest.raises(kvscrub.KVScrubError, match="cannot clear stale states under graph capture"):
        kvscrub.clear_stale_decode_states(*rows, state)
    assert state.cpu().all()
