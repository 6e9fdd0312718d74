"""A block is zero once no request holds it and it has no prefix hash, and not before."""

from contextlib import contextmanager

import pytest
import torch

from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.releases import (
    ALIGNED_STATE,
    FULL_GRAPHS,
    RELEASE,
    RUNNERS,
    selecting,
    skip_unless_served,
)

FREE = {"KVSCRUB_MODE": "free"}
LONG, SHORT = scenarios.random_prompt(1, 40), scenarios.random_prompt(2, 3)

either_scheduling = pytest.mark.parametrize(
    "asynchronous", [False, True], ids=["in-step", "asynchronous"]
)


def assert_no_harm(engine):
    report = engine.checker.report
    assert (report.stale, report.damaged) == (set(), set())


@contextmanager
def untidy_warm_up():
    """On the CPU, vLLM's warm-up happens to leave the cache as it found it."""
    from vllm.v1.engine.core import EngineCore

    initialize = EngineCore._initialize_kv_caches

    def initialize_and_litter(core, *args):
        config = initialize(core, *args)
        with torch.inference_mode():
            layers = core.vllm_config.compilation_config.static_forward_context
            caches = (getattr(layer, "kv_cache", None) for layer in layers.values())
            next(filter(torch.is_tensor, caches))[1] = 1
        return config

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(EngineCore, "_initialize_kv_caches", initialize_and_litter)
        yield


def end_requests_in_every_way(model, options):
    with untidy_warm_up(), driving(model, options) as engine:
        assert (engine.core.batch_queue is not None) == options["async_scheduling"]
        assert engine.dirty == set(), "after the warm-up"

        first, _ = engine.ask(LONG, 2)
        assert engine.dirty == engine.cached != set(), "after a finish"
        branch = [*LONG[:37], 5, 6]
        second, hit = engine.ask(branch, 2)
        assert hit
        assert engine.dirty == engine.cached, "after a prefix hit"

        # Asynchronous scheduling has by then sent a further step, which writes to the freed blocks.
        engine.add("stopped", LONG, 9, stop_token_ids=[first[0]])
        engine.finish()
        assert engine.tokens("stopped") == first[:1]
        assert engine.dirty == engine.cached, "after a stop token"

        engine.start("aborted", SHORT, 9)
        assert engine.dirty > engine.cached
        engine.abort("aborted")
        assert engine.dirty == engine.cached, "after an abort"

        evicted = min(engine.cached)
        engine.scheduler.kv_cache_manager.evict_blocks({evicted})
        assert evicted not in engine.cached
        assert engine.dirty == engine.cached != set(), "after an eviction"

        assert engine.llm.reset_prefix_cache()
        assert engine.dirty == set(), "after a prefix reset"
        assert_no_harm(engine)
        return [LONG, branch], [first, second]


@pytest.mark.hooks
@either_scheduling
@pytest.mark.parametrize("runner", RUNNERS)
def test_an_idle_engine_keeps_only_what_the_prefix_cache_names(
    host, deployed, runner, asynchronous
):
    name = "mamba2_hybrid" if asynchronous else "sliding_window"
    skip_unless_served(name, runner)
    options = deployed | {"enable_prefix_caching": True, "async_scheduling": asynchronous}
    if asynchronous:
        options |= ALIGNED_STATE | ({"prefix_match_unit": 8} if RELEASE >= (0, 26) else {})
        options |= FULL_GRAPHS if host.has_gpu else {}
    prompts, answers = host.run(
        end_requests_in_every_way, host.model(name), options, environment=FREE | selecting(runner)
    )
    assert answers == host.transformers_answers(name, prompts, 2)


# Prompt and answer lengths. The first runs on alone, in the one block that it has.
CROWD = {"a": (2, 11), "b": (31, 3), "c": (15, 3), "d": (14, 4)}


def serve_a_crowd(model, options):
    """Returns the answers, and for how many steps running a block was abandoned but not zero."""
    with driving(model, options) as engine:
        for seed, (name, (length, tokens)) in enumerate(CROWD.items()):
            engine.add(name, scenarios.random_prompt(seed, length), tokens)
        handed_out = engine.checker.report.handed_out
        waits, longest, preemptions = {}, 0, 0
        while engine.llm.llm_engine.has_unfinished_requests():
            known = len(handed_out)
            engine.step()
            waits |= dict.fromkeys(handed_out[known:], 0)
            waits = {block: waits.get(block, 0) + 1 for block in engine.dirty - engine.held}
            longest = max([longest, *waits.values()])
            preemptions += sum(r.num_preemptions for r in engine.scheduler.requests.values())
        assert preemptions
        assert_no_harm(engine)
        status = engine.status
        by_cause = status["cleared_by_cause"]
        assert by_cause["allocate"]["blocks"] == len(handed_out)
        assert by_cause["free"]["bytes"] == by_cause["free"]["blocks"] * status["bytes_per_block"]
        assert status["blocks_cleared"] == sum(count["blocks"] for count in by_cause.values())
        return (
            [engine.tokens(name) for name in CROWD],
            longest,
            engine.dirty,
            engine.cleared("free"),
        )


@pytest.mark.parametrize(("mode", "asynchronous"), [("free", 0), ("free", 1), ("allocate", 0)])
def test_a_busy_engine_clears_within_two_steps_through_preemptions(host, mode, asynchronous):
    options = host.engine_defaults | {
        "enable_prefix_caching": False,
        "async_scheduling": bool(asynchronous),
        "num_gpu_blocks_override": 6,
    }
    answers, longest_wait, dirty, counted = host.run(
        serve_a_crowd, host.model("dense"), options, environment={"KVSCRUB_MODE": mode}
    )
    for seed, (answer, (length, tokens)) in enumerate(zip(answers, CROWD.values(), strict=True)):
        prompt = scenarios.random_prompt(seed, length)
        assert [answer] == host.transformers_answers("dense", [prompt], tokens)
    is_free = mode == "free"
    assert (longest_wait <= 2, dirty == set(), counted > 0) == (is_free, is_free, is_free)
