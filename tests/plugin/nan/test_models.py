"""Recovery with no setting, for quantized models, LoRA adapters and sampled drafts."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kvscrub
from tests.engines import nans
from tests.engines.adapters import LORA, save_adapter
from tests.engines.driver import driving
from tests.engines.nan_engine import Engine, expect, options_for
from tests.engines.nans import BY_DEFAULT
from tests.engines.releases import FULL_GRAPHS, RELEASE, selecting
from tests.plugin.nan.cases import BYSTANDER
from tests.plugin.nan.test_default import start


@torch.inference_mode()
def damage_first_block(engine):
    """These bytes are NaN in every dtype. A recomputation from here is rounded as a cold run is."""
    first, *_ = nans.cached_blocks(engine.driver, engine.attention)
    for layer, blocks in engine.driver.checker.blocks():
        if layer == engine.attention:
            blocks[first] = 0xFF


def recover_from_a_damaged_prefix(engine):
    """Returns the right answer."""
    kvscrub.reset(engine.driver.llm)
    with engine.expecting():
        cold, warm = engine.ask(engine.prefix), engine.ask(engine.prefix)
    expect(engine.cached_tokens(*warm), 2 * engine.block_size, "the hit")
    damage_first_block(engine)
    with engine.expecting(recovered=1):
        engine.expect_same(engine.ask(engine.prefix), cold)
    with engine.expecting():
        again = engine.ask(engine.prefix)
    engine.expect_same(again, warm)
    expect(engine.cached_tokens(*again), 2 * engine.block_size, "the hit afterwards")
    expect(kvscrub.audit(engine.driver.llm)["non_finite"], [], "the audit")
    return engine.driver.answer(*cold)


def recover_in(model, options):
    with driving(model, options, watched=False) as driver:
        recover_from_a_damaged_prefix(Engine(driver))
        return driver.status


def half_precision(host, name, **changes):
    graphs = FULL_GRAPHS | {"max_cudagraph_capture_size": 4} if host.has_gpu else {}
    return options_for(host, name, dtype="float16", **graphs, **changes)


def test_the_search_of_an_fp8_cache_passes_its_self_test(cpu_host):
    """The interpreter cannot run attention on such a cache."""
    options = half_precision(cpu_host, "dense", kv_cache_dtype="fp8")
    status = cpu_host.run(start, cpu_host.model("dense"), options)
    assert status["details"]["nan_search"] == "2 of 2 attention layers"
    assert status["verify"] == "on"


@pytest.mark.cuda
@pytest.mark.parametrize(("weights", "cache"), [("fp8", "auto"), (None, "fp8"), ("fp8", "fp8")])
def test_fp8(gpu_host, weights, cache):
    options = half_precision(gpu_host, "wide_dense", quantization=weights, kv_cache_dtype=cache)
    status = gpu_host.run(recover_in, gpu_host.model("wide_dense"), options, environment=BY_DEFAULT)
    assert status["details"]["nan_search"] == "2 of 2 attention layers"
    # The LM head is not quantized, so this also shows that its graphs passed their self-test.
    assert status["details"]["nan_graphs"].startswith("in use")


def recover_with_and_without_an_adapter(model, options, folder):
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("adapter", 1, save_adapter(folder, seed=0))
    with driving(model, options, watched=False) as driver:
        engine, front_end = Engine(driver), driver.llm.llm_engine
        of_base_model = recover_from_a_damaged_prefix(engine)
        front_end.add_request = partial(front_end.add_request, lora_request=adapter)
        return of_base_model, recover_from_a_damaged_prefix(engine)


def test_a_request_is_recomputed_with_its_adapter(host, tmp_path):
    arguments = host.model("dense"), half_precision(host, "dense", **LORA), tmp_path
    (_, of_base_model), (_, of_adapter) = host.run(
        recover_with_and_without_an_adapter, *arguments, environment=BY_DEFAULT
    )
    assert of_adapter != pytest.approx(of_base_model, abs=0.05)


def answers_with_nan_in_the_drafters_cache(model, options):
    """The drafter gets its logits as DSpark's kernels do, with no call of `compute_logits`."""
    import triton.language as tl
    from vllm.v1.worker.gpu.sample import gumbel
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

    with pytest.MonkeyPatch.context() as patches, driving(model, options, watched=False) as driver:
        engine, drafter = Engine(driver), driver.worker.model_runner.speculator.model
        patches.setattr(drafter, "compute_logits", partial(type(drafter).compute_logits, drafter))
        if driver.worker.model_runner.device.type == "cpu":
            # The interpreter has no library of device functions, and raises for a row of NaN.
            patches.setattr(np, "nanargmax", np.argmax)
            functions = SimpleNamespace(log1p=lambda value: tl.log(1 + value))
            patches.setattr(rejection_sampler_utils, "tldevice", functions)
            patches.setattr(gumbel, "tldevice", functions, raising=False)
        layer = max(driver.layers)
        # With such logits and this temperature, sampling gives the greedy token.
        driver.worker.model_runner.model.model.norm.weight.data *= 100
        (greedy,) = engine.ask(BYSTANDER, tokens=6)
        name = engine.add(BYSTANDER, tokens=6, temperature=0.01, seed=1)
        driver.step_until(lambda: driver.tokens(name))
        nans.damage_in(driver, layer, driver.blocks_of(name, layer))
        engine.finish()
        return driver.tokens(name), driver.tokens(greedy)


@pytest.mark.hooks
@pytest.mark.skipif(RELEASE < (0, 28), reason="no drafter has kernels of its own for its logits")
def test_a_nan_in_a_sampled_draft_changes_no_token(host):
    drafter = {"method": "eagle", "num_speculative_tokens": 2, "model": host.model("eagle")}
    drafter["draft_sample_method"] = "probabilistic"
    arguments = host.model("dense"), options_for(host, "dense", speculative_config=drafter)
    sampled, greedy = host.run(
        answers_with_nan_in_the_drafters_cache, *arguments, environment=selecting("V2")
    )
    assert sampled == greedy
