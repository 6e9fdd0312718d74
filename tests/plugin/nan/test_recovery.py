"""Real engines recover from a NaN, and give the answers of a clean engine."""

import pytest

from tests.engines.nans import RECOVER
from tests.engines.releases import FULL_GRAPHS, RUNNERS, selecting, skip_unless_served
from tests.plugin.nan import cases


def run(host, name, runner, to_run, environment=RECOVER, **changes):
    skip_unless_served(name, runner)
    options = cases.options_for(host, name, **changes)
    if host.has_gpu:
        options |= FULL_GRAPHS | {"max_num_seqs": 8}
    arguments = host.model(name), options, to_run
    return host.run(cases.run_cases, *arguments, environment=environment | selecting(runner))


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("asynchronous", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_dense_model(host, runner, asynchronous):
    more = [
        cases.damage_in_mid_decode_with_seeds,
        cases.bad_token_in_mid_decode,
        cases.huge_value_in_prefix,
    ]
    status = run(host, "dense", runner, cases.EVERY_MODEL + more, async_scheduling=asynchronous)
    assert status["on_nan"] == "recover"
    assert status["cleared_by_cause"]["nan"]["blocks"]


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_hybrid(host, runner):
    run(host, "mamba2_hybrid", runner, cases.EVERY_MODEL + cases.RECURRENT, async_scheduling=True)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_sliding_window_with_chunked_prefill(host, runner):
    chunks = {"enable_chunked_prefill": True, "max_num_batched_tokens": 16, "max_num_seqs": 8}
    run(host, "windowed", runner, cases.EVERY_MODEL, async_scheduling=True, **chunks)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("method", ["ngram", "eagle"])
def test_speculation(host, runner, method):
    drafter = {"method": method, "num_speculative_tokens": 2}
    drafter |= {"model": host.model("eagle")} if method == "eagle" else {"prompt_lookup_max": 2}
    changes = {"speculative_config": drafter, "async_scheduling": method == "eagle"}
    run(host, "dense", runner, cases.EVERY_MODEL, **changes)
