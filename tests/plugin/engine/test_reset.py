"""`reset`, `empty_cache` and `clear_kv_cache`, on an engine in the same process."""

import pytest
import torch

import kvscrub
from tests.engines import models, scenarios
from tests.engines.driver import driving
from tests.engines.manual import run_recipe
from tests.engines.releases import (
    ALIGNED_STATE,
    FULL_GRAPHS,
    RUNNERS,
    selecting,
    skip_unless_served,
)

HYBRID = "mamba2_hybrid"
CACHED, RUNNING = scenarios.random_prompt(1, 34), scenarios.random_prompt(8, 5)
TOKENS = 5


def reset_beside_a_running_request(model, options):
    with driving(model, options) as engine:
        cold = engine.ask(CACHED, 1)
        engine.start("running", RUNNING, TOKENS)
        assert engine.cached
        assert engine.dirty > engine.cached

        kvscrub.reset(engine.llm)
        assert (engine.dirty, engine.cached, engine.held) == (set(), set(), set())
        counted, blocks = engine.status["cleared_by_cause"]["reset"], engine.pool.num_gpu_blocks
        assert counted == {"blocks": blocks, "bytes": blocks * engine.status["bytes_per_block"]}

        assert engine.ask(CACHED, 1) == cold
        return engine.tokens("running")


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("asynchronous", [False, True], ids=["in-step", "asynchronous"])
def test_a_reset_zeroes_all_and_recomputes_what_runs(host, deployed, runner, asynchronous):
    skip_unless_served(HYBRID, runner)
    options = deployed | ALIGNED_STATE | {"enable_prefix_caching": True}
    if host.has_gpu and asynchronous:
        options |= FULL_GRAPHS
    arguments = host.model(HYBRID), options | {"async_scheduling": asynchronous}
    answer = host.run(reset_beside_a_running_request, *arguments, environment=selecting(runner))
    assert [answer] == host.transformers_answers(HYBRID, [RUNNING], TOKENS)


def reset_with_drafts_in_flight(model, options):
    with driving(model, options) as engine:
        engine.start("running", RUNNING, 7)
        assert engine.core.batch_queue
        kvscrub.reset(engine.llm)
        engine.finish()
        return engine.tokens("running")


@pytest.mark.hooks
def test_no_token_of_a_speculative_step_in_flight_is_lost(host):
    drafter = {"method": "eagle", "model": host.model("eagle"), "num_speculative_tokens": 2}
    if host.has_gpu:
        drafter["attention_backend"] = host.engine_defaults["attention_backend"]
    options = host.engine_defaults | {"speculative_config": drafter, "async_scheduling": True}
    arguments = host.model("dense"), options
    answer = host.run(reset_with_drafts_in_flight, *arguments, environment=selecting("V2"))
    assert [answer] == host.transformers_answers("dense", [RUNNING], 7)


def use_the_context(model, options):
    with driving(model, options) as engine:
        llm, is_paused = engine.llm, engine.core.is_scheduler_paused
        engine.start("aborted", RUNNING, 20)
        with kvscrub.empty_cache(llm, abort=True):
            assert not llm.llm_engine.get_num_unfinished_requests()
            engine.add("late", RUNNING)
            kvscrub.reset(llm)
            engine.step()
            assert (is_paused(), engine.dirty, engine.tokens("late")) == (True, set(), [])
        engine.finish()
        assert engine.outputs["aborted"].outputs[0].finish_reason == "abort"
        assert not engine.scheduler.requests

        with pytest.raises(ZeroDivisionError), kvscrub.empty_cache(llm):
            raise ZeroDivisionError
        assert not is_paused()

        llm.sleep(level=0)
        before = engine.scheduler.pause_state
        kvscrub.reset(llm)
        assert engine.scheduler.pause_state == before
        llm.wake_up(["scheduling"])

        with kvscrub.empty_cache(llm):
            llm.sleep(level=0)
        assert is_paused(), "the pause is now another caller's"
        llm.wake_up(["scheduling"])

        with pytest.raises(TypeError, match="abort must be True or False, not str"):
            kvscrub.reset(llm, abort="false")
        return engine.tokens("late"), engine.ask(RUNNING)[0]


@pytest.mark.hooks
def test_the_context_aborts_nests_and_always_resumes(host):
    answers = host.run(use_the_context, host.model("dense"), host.engine_defaults)
    assert list(answers) == host.transformers_answers("dense", [RUNNING]) * 2


class Supernet:
    """A worker extension that makes one layer of the hybrid, and runs either mixer in it."""

    def set_layer_placements(self, placements):
        layers = self.model_runner.get_model().model.layers
        for mixer, layer in zip(["mamba", "attention"], layers, strict=True):
            vars(layer).pop("forward", None)
            if [mixer] != placements:
                layer.forward = lambda hidden_states, residual, **_: (hidden_states, residual)


def continuation_by_attention_alone(parent, prompt, count):
    _, model = models.build(HYBRID, parent)
    skip = model.model.layers[0].register_forward_hook(
        lambda layer, args, kwargs, output: args[0] if args else kwargs["hidden_states"],
        with_kwargs=True,
    )
    with skip:
        return models.greedy_tokens(HYBRID, parent, [prompt], count)[0]


def switch_from_state_to_attention(model, options, with_reset):
    with driving(model, options) as engine:
        state_layer, attention = engine.layer_named("mixer"), engine.layer_named("self_attn")
        as_attention = engine.layers[attention].kv_cache
        assert (engine.layers[state_layer].kv_cache[1].dtype, as_attention.dtype) == (
            torch.float32,
            torch.float16,
        )
        engine.llm.collective_rpc("set_layer_placements", args=(["mamba"],))
        engine.start("running", RUNNING, TOKENS)
        (block,) = engine.blocks_of("running", state_layer)
        before = engine.tokens("running")
        assert not as_attention[block].isfinite().all()

        if with_reset:
            run_recipe("Switch a layer", llm=engine.llm, placements=["attention"])
            assert not as_attention[block].any()
            put_next_for(engine, block, attention)
            engine.step()
            assert engine.blocks_of("running", attention) == [block]
        else:
            engine.llm.collective_rpc("set_layer_placements", args=(["attention"],))
        engine.finish()
        return before, engine.tokens("running")[len(before) :]


def put_next_for(engine, block_id, layer):
    """Order the free list so that the layer's group receives this block."""
    queue, groups = engine.pool.free_block_queue, engine.scheduler.kv_cache_config.kv_cache_groups
    free = queue.popleft_n(queue.num_free_blocks)
    free.remove(engine.pool.blocks[block_id])
    position = [layer in group.layer_names for group in groups].index(True)
    free.insert(position, engine.pool.blocks[block_id])
    queue.append_n(free)


@pytest.mark.parametrize("with_reset", [True, False])
def test_a_block_of_fp32_state_is_next_read_as_fp16_attention(host, with_reset):
    options = host.engine_defaults | {
        "dtype": "float16",
        "mamba_ssm_cache_dtype": "float32",
        "enable_prefix_caching": False,
        "async_scheduling": False,
        "worker_extension_cls": f"{__name__}.Supernet",
    }
    before, after = host.run(
        switch_from_state_to_attention, host.model(HYBRID), options, with_reset
    )
    right = host.run(continuation_by_attention_alone, host.models, RUNNING + before, len(after))
    assert (after == right) == with_reset


def clear_through_the_worker(model, options):
    with driving(model, options) as engine:
        engine.ask(RUNNING, 1)
        assert engine.llm.reset_prefix_cache()
        assert engine.dirty
        (result,) = engine.llm.collective_rpc("clear_kv_cache")
        dirty = engine.dirty
        kvscrub.reset(engine.llm)
        return result, bool(dirty), bool(engine.dirty)


def test_workers_get_clear_kv_cache(host):
    outcome = host.run(clear_through_the_worker, host.model("dense"), host.engine_defaults)
    assert outcome == (None, False, False)


def clear_with_a_packages_method(model, options):
    from vllm.v1.worker.worker_base import WorkerBase

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(WorkerBase, "clear_kv_cache", lambda _: "the package's own", raising=False)
        return clear_through_the_worker(model, options)


def test_a_packages_own_clear_kv_cache_is_left_and_not_relied_on(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    assert cpu_host.run(clear_with_a_packages_method, *arguments) == (
        "the package's own",
        True,
        False,
    )


@pytest.mark.parametrize("call", [kvscrub.reset, kvscrub.audit])
def test_it_needs_an_engine(call):
    with pytest.raises(TypeError, match="expected a vLLM LLM or AsyncLLM, not str"):
        call("llm")
