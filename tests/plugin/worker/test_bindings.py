"""A layer that is bound to new cache tensors is still cleared, or status says that it is not."""

import pytest
import torch

import kvscrub
from kvscrub.plugin.worker import zeroer
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.releases import RUNNERS, selecting, skip_unless_served

HYBRID = "mamba2_hybrid"
PROMPT = scenarios.random_prompt(1, 18)


def nans_like(tensor):
    shape, strides = tensor.shape, tensor.stride()
    new = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    return new.fill_(torch.nan)


def assert_clears_the_present_tensors(engine, right):
    engine.checker.poison()
    assert engine.ask(PROMPT) == (right, 0)
    assert engine.checker.report.stale | engine.checker.report.damaged == set()
    assert engine.status["protected"]


def bind_new_tensors(model, options):
    with driving(model, options) as engine:
        attention = engine.layers[engine.layer_named("self_attn")]
        mixer = engine.layers[engine.layer_named("mixer")]
        right, _ = engine.ask(PROMPT)
        cleared = engine.cleared("allocate")

        with kvscrub.empty_cache(engine.llm):
            attention.kv_cache = nans_like(attention.kv_cache)
        assert engine.ask(PROMPT) == (right, 0)
        assert not attention.kv_cache[0].isnan().any(), "the null block"
        assert engine.cleared("allocate") == 2 * cleared
        assert_clears_the_present_tensors(engine, right)

        # With no reset around it, and in place.
        for state in mixer.kv_cache:
            state.data = nans_like(state)
        kvscrub.reset(engine.llm)
        assert engine.dirty == set()
        assert_clears_the_present_tensors(engine, right)

        fitting = attention.kv_cache
        for unsafe in (nans_like(fitting[1:]), torch.cat([nans_like(fitting)] * 2)):
            attention.kv_cache = unsafe
            (limit,) = engine.status["limits"]
            assert "bound to cache tensors that are not safe to clear" in limit
            with pytest.raises(kvscrub.KVScrubError, match="not safe to clear"):
                kvscrub.reset(engine.llm)
            assert unsafe.isnan().all()
        # At the same address, but with blocks that reach into each other.
        attention.kv_cache = fitting
        assert engine.status["protected"]
        attention.kv_cache = fitting.as_strided(fitting.shape, (1, *fitting.stride()[1:]))
        assert not engine.status["protected"]

        # One layer gives up its cache as another gets a new one.
        for nothing in (torch.tensor([]), None):
            attention.kv_cache = nothing
            mixer.kv_cache = tuple(map(nans_like, mixer.kv_cache))
            kvscrub.reset(engine.llm)
            assert not any(state.any() for state in mixer.kv_cache)
            assert kvscrub.audit(engine.llm)["non_finite"] == []

        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(zeroer, "build_zeroer", lambda *arguments: 1 / 0)
            attention.kv_cache = nans_like(fitting)
            assert [engine.status["protected"] for _ in range(2)] == [False, False]
        attention.kv_cache = fitting
        assert engine.status["protected"]
        assert_clears_the_present_tensors(engine, right)


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
def test_the_zeroer_follows_new_tensors(host, runner):
    skip_unless_served(HYBRID, runner)
    options = host.engine_defaults | {"enable_prefix_caching": False}
    host.run(bind_new_tensors, host.model(HYBRID), options, environment=selecting(runner))
