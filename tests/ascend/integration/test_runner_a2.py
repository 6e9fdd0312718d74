from functools import partial

import pytest
import torch

from tests.ascend.engine import IS_V1, NUM_BLOCKS, dense, hybrid
from tests.ascend.npu_model import memory
from tests.engines.releases import RELEASE, needs_0_35

pytestmark = pytest.mark.npu_model("A2")

needs_triton = pytest.mark.skipif("'triton' not in config.getoption('--npu-model')")


@needs_triton
@pytest.mark.parametrize("config", [dense, hybrid])
def test_attention_keeps_vllm_ascends_kernel(start, warnings, config):
    engine = start(config())
    report = engine.serve([300])
    assert (report.stale, report.damaged, warnings) == (set(), set(), [])
    assert engine.status["details"]["attention_write"] == "triton"
    assert report.steps[0].calls["Triton launch"]


@needs_triton
def test_ids_of_steps_in_flight_do_not_overwrite_each_other(start):
    engine = start(dense())
    engine.zeroer.zero_block_ids([3])
    engine.zeroer.zero_block_ids([5])
    for blocks in engine.blocks()[0].values():
        assert [i for i in range(1, NUM_BLOCKS) if not blocks[i].any()] == [3, 5]


@needs_triton
def test_a_kernel_that_would_reach_into_other_blocks_is_not_used(start, after_allocation, warnings):
    def build_it_with_wrong_rows_per_block(runner):
        with pytest.MonkeyPatch.context() as patches:
            if IS_V1:
                is_nested = isinstance(runner.kernel_block_sizes[0], list)
                patches.setattr(runner, "kernel_block_sizes", [[64] if is_nested else 64])
            else:
                patches.setattr(runner.kv_cache_config, "num_blocks", NUM_BLOCKS // 2)
            type(runner)._init_kv_zero_meta(runner)

    def misconfigure(runner):
        runner._init_kv_zero_meta = partial(build_it_with_wrong_rows_per_block, runner)

    after_allocation(misconfigure)
    engine = start(dense())
    report = engine.serve()
    assert (report.stale, report.damaged) == (set(), set())
    assert engine.zeroer_details == {"attention_write": "slices"}
    (warning,) = warnings
    assert "2 of 2 attention layers with slice writes" in warning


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
        stock = runner._kv_block_zeroer if IS_V1 else runner.kv_block_zeroer._zeroers[0]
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
    assert engine.zeroer_details == {"attention_write": "slices"}
    (warning,) = warnings
    assert "no compiler" in warning


def test_without_triton_direct_writes_cover_everything(
    start, after_allocation, monkeypatch, warnings
):
    after_allocation(lambda runner: monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", False))
    engine = start(hybrid())
    report = engine.serve()
    assert (report.stale, report.damaged) == (set(), set())
    assert engine.zeroer_details == {"attention_write": "slices"}
    (warning,) = warnings
    assert "Triton is not available" in warning


@pytest.mark.skipif(RELEASE >= (0, 30), reason="this release keeps every state inside its page")
def test_it_is_disabled_where_planes_give_different_ids_the_same_bytes(start):
    engine = start(hybrid(), block_size=1024)
    assert not engine.status["protected"]
    assert "shares bytes with" in engine.status["limits"][0]
