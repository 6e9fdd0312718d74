"""Real engines recover from a NaN, and give the answers of a clean engine."""

import re

import pytest

from tests.engines.host import HostError
from tests.engines.nan_engine import options_for, run_cases
from tests.engines.nans import ABORT, RECOVER, UNCHECKED
from tests.engines.releases import (
    FULL_GRAPHS,
    RELEASE,
    RUNNERS,
    needs_0_35,
    selecting,
    skip_unless_served,
)
from tests.plugin.nan import cases

every_runner = pytest.mark.parametrize("runner", RUNNERS)
CHUNKS = {"enable_chunked_prefill": True, "max_num_batched_tokens": 16}


def run(host, name, runner, to_run, environment=RECOVER, **changes):
    skip_unless_served(name, runner)
    options = options_for(host, name, **{"async_scheduling": True} | changes)
    if host.has_gpu:
        options |= FULL_GRAPHS
    elif runner == "V2" and RELEASE < (0, 31):
        # Those releases' V2 runner needs a GPU for random sampling and for grammars.
        to_run = [case for case in to_run if case not in cases.NOT_GREEDY]
    arguments = host.model(name), options, to_run
    return host.run(run_cases, *arguments, environment=environment | selecting(runner))


@pytest.mark.hooks
@every_runner
def test_a_dense_model(host, runner):
    to_run = [
        cases.damaged_prefix,
        cases.damage_in_mid_decode_with_seeds,
        cases.storm,
        cases.failure_in_a_step_that_sends_log_probabilities,
    ]
    status = run(
        host,
        "dense",
        runner,
        to_run + [cases.bad_token, cases.damaged_prefix_with_several_answers] * host.has_gpu,
    )
    assert status["on_nan"] == "recover"
    assert status["cleared_by_cause"]["nan"]["blocks"]
    origin = r"layer model.layers.0.self_attn.attn on rank 0, in block \d+ \(tokens 16 to 31\)"
    assert re.search(
        rf"kvscrub: NaN in request 'request 4:-\w+': first in {origin}, which came from the "
        r"prefix cache\. Outcome: recovered\.\n",
        host.last_log,
    )


@pytest.mark.slow
@every_runner
def test_what_a_request_can_ask_for(host, runner):
    to_run = [
        cases.damage_under_a_grammar,
        cases.damage_between_chunks_with_prompt_log_probabilities,
        cases.bad_token_in_mid_decode,
    ]
    run(host, "dense", runner, to_run, skip_tokenizer_init=False, **CHUNKS)


@pytest.mark.slow
@every_runner
def test_the_rarer_causes_with_synchronous_scheduling(cpu_host, runner):
    to_run = [
        cases.bad_token,
        cases.huge_value_in_prefix,
        cases.damaged_prefix_with_several_answers,
        cases.nan_in_the_null_block,
        cases.damage_before_every_token,
        cases.abort_during_the_recomputation,
    ]
    run(cpu_host, "dense", runner, to_run, async_scheduling=False)


@pytest.mark.slow
@every_runner
def test_a_hybrid(host, runner):
    to_run = [cases.damaged_saved_state, cases.damaged_running_state]
    run(host, "mamba2_hybrid", runner, to_run + cases.EVERY_MODEL * host.has_gpu)


@pytest.mark.slow
@needs_0_35
def test_a_preemption_caches_no_damaged_state(cpu_host):
    run(cpu_host, "mamba2_hybrid", "V2", [cases.damaged_state_that_a_preemption_would_cache], ABORT)


@pytest.mark.slow
def test_a_sliding_window(cpu_host):
    run(cpu_host, "windowed", RUNNERS[-1], [cases.damaged_hit_that_the_window_has_left], **CHUNKS)
    assert "(tokens 0 to 15), which came from the prefix cache" in cpu_host.last_log


@pytest.mark.slow
@needs_0_35
def test_a_cache_that_cannot_be_searched_keeps_the_sound_prefix_too(cpu_host):
    run(cpu_host, "dense", "V2", [cases.bad_token_at_the_end], kv_cache_dtype="int8_per_token_head")


@pytest.mark.slow
@every_runner
@pytest.mark.parametrize("method", ["ngram", "eagle"])
def test_speculation(host, runner, method):
    if (method, runner) == ("ngram", "V2") and RELEASE < (0, 32):
        pytest.skip("this release's V2 runner has no n-gram drafter")
    drafter = {"method": method, "num_speculative_tokens": 2}
    drafter |= {"model": host.model("eagle")} if method == "eagle" else {"prompt_lookup_max": 2}
    # On the CPU, V1 does not correct an asynchronous step's positions for rejected drafts.
    asynchronous = method == "eagle" and (runner == "V2" or host.has_gpu)
    to_run = [cases.damage_in_repetitive_text] + cases.EVERY_MODEL * host.has_gpu
    if method == "eagle":
        to_run += [cases.damage_in_the_drafters_cache, cases.nan_in_the_drafters_logits]
    changes = {"speculative_config": drafter, "async_scheduling": asynchronous}
    run(host, "dense", runner, to_run, **changes)


@needs_0_35
def test_a_session_of_streamed_input(cpu_host):
    run(cpu_host, "dense", "V2", [cases.nan_while_a_session_waits_for_input])


def test_abort_ends_a_request_at_its_first_nan(cpu_host):
    to_run = [
        cases.damaged_prefix_aborts_one_request,
        cases.bad_token_aborts,
        cases.nan_in_the_logits_alone_aborts,
    ]
    run(cpu_host, "dense", RUNNERS[-1], to_run, ABORT)


def test_with_the_check_off_a_nan_reaches_the_sampler(cpu_host):
    with pytest.raises(HostError, match=r"All-NaN slice|outcomes: got"):
        run(cpu_host, "dense", RUNNERS[-1], [cases.damage_in_mid_decode], environment=UNCHECKED)
