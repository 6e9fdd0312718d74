import json
from functools import partial

import pytest
import torch
import transformers

from tests.ascend.engine import ATTENTION, IS_0_23, NEUTRAL_SCALE, NUM_BLOCKS, dense, hybrid
from tests.ascend.npu_model import memory
from tests.engines.releases import needs_0_35

pytestmark = pytest.mark.npu_model("A2")

needs_triton = pytest.mark.skipif("'triton' not in config.getoption('--npu-model')")


@needs_triton
def test_attention_keeps_vllm_ascends_kernel(start):
    engine = start(dense())
    report = engine.serve([300])
    assert report.stale == set()
    assert engine.status["details"] == {"attention_write": "triton"}
    assert report.steps[0].calls["Triton launch"]


@needs_triton
def test_ids_of_steps_in_flight_do_not_overwrite_each_other(start):
    engine = start(dense())
    engine.zeroer.zero_block_ids([3])
    engine.zeroer.zero_block_ids([5])
    for blocks in engine.blocks()[0].values():
        assert [i for i in range(1, NUM_BLOCKS) if not blocks[i].any()] == [3, 5]


@needs_triton
def test_a_kernel_that_would_reach_into_other_blocks_is_not_used(start, after_allocation):
    def build_it_with_wrong_rows_per_block(runner):
        with pytest.MonkeyPatch.context() as patches:
            if IS_0_23:
                patches.setattr(runner, "kernel_block_sizes", [[64]])
            else:
                patches.setattr(runner.kv_cache_config, "num_blocks", NUM_BLOCKS // 2)
            type(runner)._init_kv_zero_meta(runner)

    def misconfigure(runner):
        runner._init_kv_zero_meta = partial(build_it_with_wrong_rows_per_block, runner)

    after_allocation(misconfigure)
    engine = start(dense())
    report = engine.serve()
    assert (report.stale, report.damaged) == (set(), set())
    assert engine.status["details"] == {"attention_write": "slices"}


@needs_triton
@needs_0_35
def test_a_long_prefill_stays_within_the_launch_limit(start, device):
    engine = start(dense(num_key_value_heads=2), num_gpu_blocks_override=4096)
    with device.counting() as calls:
        engine.zeroer.zero_block_ids(list(range(4096)))
    # The interpreter would take minutes.
    device.discard_queue()
    # For each of K and V: 4,096 ids, 2 layers and 16 chunks make 131,072 programs.
    assert calls["Triton launch"] == 2 * 3


@needs_triton
def test_it_keeps_no_table_that_sleep_could_discard(start, after_allocation):
    tables = []

    def build_it_with_the_cache(runner):
        runner._init_kv_zero_meta()
        stock = runner._kv_block_zeroer if IS_0_23 else runner.kv_block_zeroer._zeroers[0]
        tables.append(stock._meta[0])

    after_allocation(build_it_with_the_cache)
    engine = start(dense())
    # After sleep such a table is garbage. Here it points at one layer, so that nothing faults.
    with torch.inference_mode():
        addresses = memory.on_host(tables[0]).view(torch.int64)
        addresses.fill_(addresses[0].item())
    assert engine.serve([300]).stale == set()


@needs_triton
def test_a_kernel_that_does_not_compile_gives_way_to_direct_writes(
    start, after_allocation, monkeypatch, warnings
):
    def fail(*args, **kwargs):
        raise RuntimeError("no compiler")

    launch = "triton.runtime.interpreter.GridExecutor.__call__"
    with monkeypatch.context() as patches:
        after_allocation(lambda runner: patches.setattr(launch, fail))
        engine = start(dense())
    assert engine.serve([300]).stale == set()
    assert engine.status["details"] == {"attention_write": "slices"}
    (warning,) = warnings
    assert "no compiler" in warning


def test_without_triton_direct_writes_cover_everything(start, after_allocation, monkeypatch):
    after_allocation(lambda runner: monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", False))
    engine = start(hybrid())
    report = engine.serve()
    assert (report.stale, report.damaged) == (set(), set())
    assert engine.status["details"] == {"attention_write": "slices"}


@pytest.mark.skipif(not IS_0_23, reason="0.35 keeps every state inside its page")
def test_it_is_disabled_where_planes_give_different_ids_the_same_bytes(start):
    engine = start(hybrid(), block_size=1024)
    assert not engine.status["protected"]
    assert "shares bytes with" in engine.status["limits"][0]


@pytest.fixture
def start_with_mxfp(start, tmp_path):
    """As for a ModelSlim checkpoint that quantises the cache and no weight."""

    def start_with_mxfp(config):
        with torch.device("meta"):
            weights = list(transformers.AutoModelForCausalLM.from_config(config).state_dict())
        weights += [
            f"model.layers.{layer}.mlp.experts.0.{part}_proj.weight"
            for layer in range(config.num_hidden_layers)
            for part in ("gate", "up", "down")
        ]
        description = dict.fromkeys(weights, "FLOAT")
        description["kv_cache_type"] = "K_DYNAMIC_V_STATIC_MXFP8_PER_CHANNEL"
        (tmp_path / "quant_model_description.json").write_text(json.dumps(description))
        # In float32, the state is long enough to reach the scales.
        dtypes = {"dtype": "bfloat16", "mamba_ssm_cache_dtype": "float32"}
        return start(config, quantization="ascend", kv_cache_dtype="mxfp8", **dtypes)

    return start_with_mxfp


@needs_0_35
@pytest.mark.parametrize("config", [dense, hybrid])
def test_mxfp_scales_are_in_every_attention_block_and_in_no_state(start_with_mxfp, config):
    from vllm_ascend.worker.v2.utils import MXFPVScaleBlockZeroer

    engine = start_with_mxfp(config())
    # Waking from sleep looks for this class.
    assert isinstance(engine.zeroer, MXFPVScaleBlockZeroer)
    scales = memory.on_host(engine.layers[ATTENTION].kv_cache[3])
    is_overlaid_by_poisoned_state = not scales.eq(NEUTRAL_SCALE).all()
    assert is_overlaid_by_poisoned_state == (config is hybrid)
    report = engine.serve()
    assert (report.stale, report.damaged, report.lost_scales) == (set(), set(), set())

    engine.zeroer.delegate.clear_all()
    torch.npu.synchronize()
    assert scales.eq(NEUTRAL_SCALE).all()


def build_zeroer_without_refill(runner):
    """As for a static component that vllm-ascend declares, and does not write again."""

    def unwrap():
        type(runner)._init_kv_zero_meta(runner)
        runner.kv_block_zeroer = runner.kv_block_zeroer.delegate

    runner._init_kv_zero_meta = unwrap


@needs_0_35
def test_a_static_component_survives_steps_and_resets(start_with_mxfp, after_allocation):
    after_allocation(build_zeroer_without_refill)
    engine = start_with_mxfp(dense())
    engine.zeroer.clear_all()
    report = engine.serve([300, 40])
    assert report.handed_out
    assert (report.stale, report.lost_scales) == (set(), set())


@needs_0_35
def test_it_is_disabled_where_state_overlays_static_data_with_no_refill(
    start_with_mxfp, after_allocation
):
    after_allocation(build_zeroer_without_refill)
    assert "nothing would refill it" in start_with_mxfp(hybrid()).status["limits"][0]


@needs_0_35
def test_the_self_test_finds_static_scales_that_a_clear_erases(start_with_mxfp, monkeypatch):
    monkeypatch.setattr("kvscrub.ascend.integration.scales._refill_scaled_groups", lambda *_: None)
    with pytest.raises(RuntimeError, match=f"self-test failed .* static data of {ATTENTION}"):
        start_with_mxfp(hybrid())


@needs_0_35
def test_scales_that_the_layer_does_not_declare_are_kept_too(start_with_mxfp, after_allocation):
    def undeclare(runner):
        """As in vllm-ascend 0.30."""
        build_zeroer_without_refill(runner)
        for layer in runner.compilation_config.static_forward_context.values():
            vars(layer).pop("static_kv_cache_components", None)

    after_allocation(undeclare)
    engine = start_with_mxfp(dense())
    scales = memory.on_host(engine.layers[ATTENTION].kv_cache[3]).view(torch.uint8)
    with torch.inference_mode():
        scales.fill_(NEUTRAL_SCALE)
    engine.zeroer.zero_block_ids([1, 2])
    engine.zeroer.clear_all()
    torch.npu.synchronize()
    assert scales.eq(NEUTRAL_SCALE).all()
