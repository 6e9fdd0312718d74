"""A NaN in the cache that attention keeps from the logits is found by the search of a prefill."""

import pytest
import torch

import kvscrub
from kvscrub.plugin.engine.checksums import checks, scope
from kvscrub.plugin.engine.recovery import prefills
from kvscrub.plugin.worker.cache_reader import CacheReader
from tests.engines import nans, scenarios
from tests.engines.corruption import UNVERIFIED
from tests.engines.driver import driving
from tests.engines.nan_engine import Engine, expect, options_for, run_cases
from tests.engines.nans import ABORT, BAD_TOKEN, RECOVER, WITHOUT_SEARCH
from tests.engines.offloading import connector_config
from tests.engines.releases import FULL_GRAPHS, RUNNERS, needs_0_35
from tests.plugin.nan import cases
from tests.plugin.nan.test_recovery import CHUNKS, every_runner, run


def hide_nans(engine):
    nans.hide_from_logits(engine.driver.layers)


def decode_steps_search_nothing(engine):
    """Two requests share a prefix, whose blocks are read once."""
    searched, start = [], CacheReader.start

    def note_and_start(search, blocks_by_group):
        searched.append(sum(map(len, blocks_by_group.values())))
        return start(search, blocks_by_group)

    engine.ask(engine.prefix, tokens=1)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(CacheReader, "start", note_and_start)
        engine.ask(engine.prefix, engine.prefix, tokens=4)
    expect(searched, [2 + 1 + 1], "the blocks of each search")


def nan_that_an_earlier_request_left(engine):
    """The step zeroes those blocks, so a search that ran before it would find them."""
    next_free = engine.driver.pool.free_block_queue.get_all_free_blocks()[:3]
    nans.damage_in(engine.driver, engine.attention, [block.block_id for block in next_free])
    with engine.expecting():
        engine.ask(engine.prefix)


def output_that_has_no_step(engine):
    """After a fault, vLLM's fault tolerance passes on a connector's output in this way."""
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

    with engine.expecting(failed=1):
        engine.add([BAD_TOKEN, 11])
        engine.driver.step()
        no_step = SchedulerOutput.make_empty()
        engine.driver.scheduler.update_from_output(no_step, EMPTY_MODEL_RUNNER_OUTPUT)
        engine.finish()


def state_that_looks_like_nan(engine):
    """Groups overlay their blocks, and these bytes are finite only in the state's own dtype."""
    mixer = engine.driver.layer_named("mixer")
    engine.ask(engine.prefix, tokens=1)
    state = engine.driver.layers[mixer].kv_cache[-1]
    with torch.inference_mode():
        state.view(torch.int32)[nans.cached_blocks(engine.driver, mixer)] |= 0xFFFF
    with engine.expecting():
        (name,) = engine.ask(engine.prefix)
    assert engine.cached_tokens(name)
    engine.driver.worker.clear_kv_cache()


def state_saved_from_a_damaged_prefix(engine):
    """The state is finite but wrong, and lies in a block that the request does not hold.

    From 0.36 that is a prefill checkpoint. In 0.35 it can be the copy of a partly filled block.
    """
    prefix = engine.prefix[: engine.block_size + 1]
    for length in (2 * engine.block_size + 3, engine.block_size + 11):
        prompt = engine.prefix[:length]
        kvscrub.reset(engine.driver.llm)
        clean = engine.ask([*prompt, 11], tokens=2)
        kvscrub.reset(engine.driver.llm)
        engine.ask(prefix, tokens=1)
        damaged, *_ = nans.cached_blocks(engine.driver, engine.attention)
        nans.damage_in(engine.driver, engine.attention, [damaged])
        with engine.expecting(recovered=1):
            engine.ask(prompt, tokens=2)
        with engine.expecting():
            (again,) = engine.ask([*prompt, 11], tokens=2)
        assert engine.cached_tokens(again) > len(prefix)
        engine.expect_same([again], clean)


def hit_on_blocks_computed_from_a_damaged_prefix(engine):
    """The second request hits what the first writes in that step. Its window is past the damage."""
    longer = engine.prefix + scenarios.random_prompt(3, 3 * engine.block_size)
    clean = engine.ask(longer, [*longer, 11], tokens=2)
    kvscrub.reset(engine.driver.llm)
    engine.ask(engine.prefix, tokens=1)
    *_, damaged = nans.cached_blocks(engine.driver, engine.attention)
    nans.damage_in(engine.driver, engine.attention, [damaged])
    engine.expect_same(engine.ask(longer, [*longer, 11], tokens=2), clean)


def abort_before_the_nan_is_known(engine):
    """The aborted request's blocks are finite but wrong, and follow a prefix that is repaired."""
    driver, longer = engine.driver, engine.prefix + scenarios.random_prompt(3, engine.block_size)
    cold = engine.ask(longer)
    kvscrub.reset(driver.llm)
    engine.ask(engine.prefix, tokens=1)
    nans.damage_in(driver, engine.attention, nans.cached_blocks(driver, engine.attention)[:1])
    name = engine.add(longer)
    driver.step()
    assert driver.core.batch_queue, "its prefill must be in flight"
    driver.abort(name)
    engine.finish()
    # With checksums, the aborted request's hit has shown the damaged block to be corrupt.
    with engine.expecting(**{} if driver.status["verify"] == "on" else {"recovered": 1}):
        engine.ask(engine.prefix, tokens=1)
    engine.expect_same(engine.ask(longer), cold)


def damage_in_the_drafters_prefix(engine):
    drafter = max(engine.driver.layers)
    clean = engine.ask(engine.prefix)
    nans.damage_in(engine.driver, drafter, sorted(engine.driver.cached))
    with engine.expecting():
        names = engine.ask(engine.prefix)
    assert engine.cached_tokens(*names)
    engine.expect_same(names, clean)
    engine.driver.worker.clear_kv_cache()


@pytest.mark.hooks
@every_runner
def test_a_dense_model(cpu_host, runner):
    to_run = [
        hide_nans,
        cases.damaged_prefix,
        cases.bad_token,
        nan_that_an_earlier_request_left,
        output_that_has_no_step,
        abort_before_the_nan_is_known,
    ]
    status = run(cpu_host, "dense", runner, to_run)
    assert status["details"]["nan_search"] == "2 of 2 attention layers"


def test_without_checksums_only_prefills_are_searched(cpu_host):
    to_run = [hide_nans, decode_steps_search_nothing, abort_before_the_nan_is_known]
    run(cpu_host, "dense", RUNNERS[-1], to_run, RECOVER | UNVERIFIED)


def test_without_the_search_the_logits_still_show_a_damaged_prefix(cpu_host):
    status = run(cpu_host, "dense", RUNNERS[-1], [cases.damaged_prefix], RECOVER | WITHOUT_SEARCH)
    assert status["details"]["nan_search"] == "0 of 2 attention layers"


@pytest.mark.slow
def test_chunks_under_a_window_with_synchronous_scheduling(cpu_host):
    to_run = [hide_nans, cases.damaged_hit_that_the_window_has_left, cases.storm]
    run(cpu_host, "windowed", RUNNERS[-1], to_run, async_scheduling=False, **CHUNKS)


@pytest.mark.slow
def test_a_request_that_holds_only_finite_results_of_a_hidden_nan_is_recomputed(cpu_host):
    to_run = [hide_nans, hit_on_blocks_computed_from_a_damaged_prefix]
    run(cpu_host, "windowed", RUNNERS[-1], to_run, max_num_batched_tokens=128)


@pytest.mark.slow
def test_a_recurrent_state_is_not_read_as_attentions_values(cpu_host):
    to_run = [state_that_looks_like_nan]
    options = {"dtype": "float16", "mamba_ssm_cache_dtype": "float32"}
    run(cpu_host, "mamba2_hybrid", RUNNERS[-1], to_run, ABORT, **options)


@pytest.mark.slow
@needs_0_35
def test_a_state_that_was_computed_from_a_hidden_nan_leaves_the_cache(host):
    to_run = [hide_nans, state_saved_from_a_damaged_prefix]
    options = options_for(host, "attention_then_mamba2", prefix_match_unit=8, async_scheduling=True)
    host.run(run_cases, host.model("attention_then_mamba2"), options, to_run, environment=RECOVER)


@pytest.mark.slow
def test_a_drafters_layers_are_not_searched(cpu_host):
    drafter = {"method": "eagle", "num_speculative_tokens": 2, "model": cpu_host.model("eagle")}
    options = {"speculative_config": drafter, "async_scheduling": False}
    to_run = [damage_in_the_drafters_prefix]
    run(cpu_host, "dense", RUNNERS[-1], to_run, ABORT, **options)


def endings_after_a_bad_prompt(model, options):
    from tests.engines.third_party import NeverFlushes, Shared

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", Shared(), raising=False)
        patches.setattr(NeverFlushes, "request_finished", lambda *arguments: (False, None))
        with driving(nans.with_bad_token(model), options, watched=False) as driver:
            engine = Engine(driver)
            prompts = [[BAD_TOKEN] * (3 * engine.block_size - 1), *[cases.BYSTANDER] * 5]
            return [engine.ending(*engine.ask(prompt, tokens=1))[0] for prompt in prompts]


@pytest.mark.slow
def test_a_nan_behind_the_tokens_of_a_spared_block_ends_no_request(cpu_host):
    connector = connector_config("NeverFlushes", "tests.engines.third_party")
    small = {"num_gpu_blocks_override": 6, "max_model_len": 64}
    options = options_for(cpu_host, "dense", kv_transfer_config=connector, **small)
    arguments = cpu_host.model("dense"), options
    endings = cpu_host.run(endings_after_a_bad_prompt, *arguments, environment=ABORT)
    assert endings == ["error", *["length"] * 5]


def endings_with_late_searches(model, options):
    """As under Ray's older executor, each search runs after the steps that were in flight."""
    with pytest.MonkeyPatch.context() as patches:
        for module in (checks, prefills, scope):
            patches.setattr(module, "can_queue_calls", lambda executor: False)
        with driving(nans.with_bad_token(model), options, watched=False) as driver:
            engine = Engine(driver)
            hide_nans(engine)
            bad = scenarios.random_prompt(1, 32) + [BAD_TOKEN] * 20
            names = engine.ask(bad, scenarios.random_prompt(2, 30), tokens=2)
            return [engine.ending(name)[0] for name in names]


@pytest.mark.slow
def test_a_late_search_does_not_blame_a_blocks_last_owner(cpu_host):
    """The first step fills the pool. In the next, the bad request takes the other's blocks."""
    small = {"num_gpu_blocks_override": 5, "max_model_len": 64, "async_scheduling": True}
    chunks = CHUNKS | {"max_num_batched_tokens": 64, "long_prefill_token_threshold": 32}
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense", **small, **chunks)
    endings = cpu_host.run(endings_with_late_searches, *arguments, environment=ABORT)
    assert endings == ["error", "length"]


def damaged_long_prefix(engine):
    engine.prefix = scenarios.random_prompt(1, 400)
    cases.damaged_prefix(engine)


def damage_in_a_long_decode(engine):
    prompt = scenarios.random_prompt(1, 400)
    clean = engine.ask(prompt, tokens=7)
    with engine.expecting(recovered=1):
        name = engine.add(prompt, 7)
        engine.driver.step_until(lambda: len(engine.driver.tokens(name)) > 1)
        first, *_ = engine.driver.blocks_of(name, engine.attention)
        nans.damage_in(engine.driver, engine.attention, [first])
        engine.finish()
    engine.expect_same([name], clean)


def hidden_damage_in_a_long_decode(engine):
    """If the splits keep this NaN from the logits, tokens are sampled from it."""
    prompt = scenarios.random_prompt(1, 400)
    name = engine.add(prompt, 7)
    engine.driver.step_until(lambda: len(engine.driver.tokens(name)) > 1)
    nans.damage_in(
        engine.driver, engine.attention, engine.driver.blocks_of(name, engine.attention)[:1]
    )
    engine.finish()
    expect(engine.ending(name)[0], "error", name)


@needs_0_35
@pytest.mark.cuda
@pytest.mark.parametrize("name", ["wide_dense", "wide_mla"])
@pytest.mark.parametrize(
    ("to_run", "attention", "settings"),
    [
        ([damaged_long_prefix, hidden_damage_in_a_long_decode], {}, {}),
        ([damage_in_a_long_decode], {"flash_attn_max_num_splits_for_cuda_graph": 1}, UNVERIFIED),
    ],
)
def test_vllms_default_attention(gpu_host, name, to_run, attention, settings):
    options = options_for(gpu_host, name, **FULL_GRAPHS, attention_config=attention) | {
        "attention_backend": None,
        "dtype": "float16",
        "block_size": 64,
        "max_model_len": 512,
        "max_num_batched_tokens": 512,
    }
    gpu_host.run(run_cases, gpu_host.model(name), options, to_run, environment=RECOVER | settings)
