"""Every way in which vLLM's planner and allocator can lay a cache out."""

import pytest
import torch

from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.releases import (
    CACHE_LAYOUTS,
    PER_TOKEN_SCALES,
    RUNNERS,
    layouts_from_the_environment,
    selecting,
    skip_unless_served,
)

HYBRID = "doubled_mamba2_hybrid"
PROMPT = scenarios.random_prompt(1, 17)
HEAD_SIZE = 32
# In a layer's page of the dense model: a key and a value, for 16 tokens and 2 heads.
VECTORS = 2 * 16 * 2

pytestmark = [pytest.mark.hooks, pytest.mark.parametrize("runner", RUNNERS)]


def clear_some_blocks(driver):
    """Through the runner, over noise, and judged in each layer's own tensors."""
    from vllm.v1.core.sched.output import SchedulerOutput

    update = getattr(driver.worker.model_runner, driver.checker.update_method)
    last = driver.pool.num_gpu_blocks - 1
    for block_ids in ([1], [last, 4, 3]):
        step = SchedulerOutput.make_empty()
        step.new_block_ids_to_zero = block_ids
        with torch.inference_mode():
            for _, blocks in driver.checker.blocks():
                blocks.random_(1, 256)
            expected = driver.checker.snapshot()
            update(step)
            for (layer, wanted), (_, found) in zip(
                expected, driver.checker.snapshot(), strict=True
            ):
                wanted[block_ids] = 0
                assert found.equal(wanted), layer


def probe(model, options):
    """The strides of the layers' tensors, the status, and an answer from a poisoned cache."""
    with layouts_from_the_environment(), driving(model, options, watched=False) as driver:
        clear_some_blocks(driver)
        driver.checker.poison()
        strides = tuple(blocks.stride() for _, blocks in driver.checker.blocks())
        return strides, driver.status, driver.ask(PROMPT, 1)[0]


def probe_each(host, name, runner, variable, values):
    skip_unless_served(name, runner)
    arguments = probe, host.model(name), host.engine_defaults
    outcomes = [host.run(*arguments, environment=selecting(runner) | {variable: v}) for v in values]
    strides, statuses, answers = zip(*outcomes, strict=True)
    assert len(set(strides)) == len(values), "vLLM did not take each layout"
    assert all(status["protected"] for status in statuses)
    assert list(answers) == host.transformers_answers(name, [PROMPT], 1) * len(values)


def test_every_order_of_an_attention_cache(cpu_host, runner):
    probe_each(cpu_host, "dense", runner, "VLLM_KV_CACHE_LAYOUT", CACHE_LAYOUTS)


@pytest.mark.slow
def test_every_order_of_a_buffer_that_attention_and_state_share(cpu_host, runner):
    # vLLM gives a hybrid no layout that splits a page.
    layouts = [layout for layout in CACHE_LAYOUTS if layout not in ("LHBNC", "BHLNC")]
    probe_each(cpu_host, HYBRID, runner, "VLLM_KV_CACHE_LAYOUT", layouts)


def test_both_orders_of_a_convolution_state(cpu_host, runner):
    probe_each(cpu_host, HYBRID, runner, "VLLM_SSM_CONV_STATE_LAYOUT", ["SD", "DS"])


def probe_quantised(model, options):
    """The kernels for these types need a GPU, so nothing is asked. The cache is the real one."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(torch.accelerator, "current_device_index", int)
        with driving(model, options, watched=False) as driver:
            clear_some_blocks(driver)
            return driver.status


@pytest.mark.parametrize(("dtype", "bytes_per_value"), PER_TOKEN_SCALES.items())
def test_per_token_scales_go_with_their_block(cpu_host, runner, dtype, bytes_per_value):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | {"kv_cache_dtype": dtype}
    status = cpu_host.run(probe_quantised, *arguments, environment=selecting(runner))
    layers, scale_bytes = 2, 4
    assert status["bytes_per_block"] == layers * VECTORS * (
        HEAD_SIZE * bytes_per_value + scale_bytes
    )


def probe_shared(model, options, borrower, lender):
    """No tiny checkpoint shares a cache, so one of Llama's layers is told what Gemma's are."""
    from vllm.model_executor.layers.attention import Attention

    initialize = Attention.__init__

    def borrow(layer, *args, prefix, **kwargs):
        if borrower in prefix:
            kwargs["kv_sharing_target_layer_name"] = prefix.replace(borrower, lender)
        initialize(layer, *args, prefix=prefix, **kwargs)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Attention, "__init__", borrow)
        return probe(model, options)


def test_a_cache_that_two_layers_share_is_cleared_once(cpu_host, runner):
    arguments = probe_shared, cpu_host.model("dense"), cpu_host.engine_defaults, "1.", "0."
    strides, status, _ = cpu_host.run(*arguments, environment=selecting(runner))
    assert len(strides) == 2
    assert status["bytes_per_block"] == VECTORS * HEAD_SIZE * torch.float32.itemsize


@pytest.mark.parametrize(
    ("borrower", "lender", "message"),
    [
        ("1.", "1.", "cannot be the same as the current layer"),
        ("0.", "1.", "must come before the current layer"),
        ("1.", "0.absent.", "is not a valid Attention layer"),
    ],
    ids=["itself", "later", "missing"],
)
def test_vllm_still_refuses_a_bad_sharing_target(cpu_host, runner, borrower, lender, message):
    arguments = probe_shared, cpu_host.model("dense"), cpu_host.engine_defaults, borrower, lender
    with pytest.raises(HostError, match=f"ValueError: Specified KV sharing target .*{message}"):
        cpu_host.run(*arguments, environment=selecting(runner))
