"""With no setting, finite damage is found, and its request is recomputed or ends with an error."""

import re

import pytest

from tests.engines import nans
from tests.engines.corruption import BY_DEFAULT, NO_BACKGROUND, UNVERIFIED, run_cases
from tests.engines.host import HostError
from tests.engines.nan_engine import options_for
from tests.engines.releases import RUNNERS, selecting, skip_unless_served
from tests.plugin.checksums import cases

IN_ANY_CACHE = [
    cases.hit_with_another_prompts_bytes,
    cases.damage_before_the_last_token,
    cases.audit_finds_and_evicts,
]
DENSE = [
    *IN_ANY_CACHE,
    cases.shared_hit_is_read_once,
    cases.damage_before_a_stop_token,
    cases.aborted_request_leaves_no_wrong_block,
    cases.preempted_request_has_sent_wrong_tokens,
    cases.hit_reveals_damage_in_a_running_request,
    cases.audit_ends_a_running_request,
    cases.nan_on_top_of_finite_damage,
    cases.nan_that_attention_hides_during_decoding,
]


def run(host, name, chosen, runner="V2", settings=BY_DEFAULT, **changes):
    skip_unless_served(name, runner)
    environment = settings | NO_BACKGROUND | selecting(runner)
    options = options_for(host, name, **{"async_scheduling": True} | changes)
    return host.run(run_cases, host.model(name), options, chosen, environment=environment)


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
def test_a_dense_model(host, runner):
    status = run(host, "dense", DENSE, runner, nans.BY_DEFAULT)
    assert status["verify"] == "on"
    assert status["details"]["checksums"].endswith("they cover 2 of 2 layers")
    assert status["cleared_by_cause"]["corrupt"]["blocks"]
    lines = re.findall(r"kvscrub: corrupt block .*", host.last_log)
    assert re.fullmatch(
        r"kvscrub: corrupt block \d+ on rank 0, found on a hit, in request 'request \d+:\S*'\. Its "
        r"bytes came from a hit in the prefix cache\. It has the checksum of block \d+, so this is "
        r"a mix-up and not noise\. Outcome: the request is recomputed\.",
        lines[0],
    )
    assert re.search("a request gave it up.* The request computed it. Outcome: .* error", lines[2])


def test_synchronous_scheduling_and_chunks(host):
    chosen = [cases.damage_before_a_stop_token, cases.damage_between_chunks]
    run(host, "dense", chosen, async_scheduling=False, max_num_batched_tokens=24)


def test_a_sliding_window(host):
    run(
        host,
        "windowed",
        [cases.hit_with_another_prompts_bytes, cases.damage_that_leaves_the_window],
    )


@pytest.mark.hooks
def test_a_hybrid(host):
    run(host, "mamba2_hybrid", [*IN_ANY_CACHE[:2], cases.saved_state_with_another_prompts_bytes])


def test_without_prefix_caching_or_recovery_from_nan(host):
    settings, chosen = BY_DEFAULT | {"KVSCRUB_ON_NAN": "off"}, [cases.damage_before_the_last_token]
    run(host, "dense", chosen, settings=settings, enable_prefix_caching=False)


def wrong_answer_from_another_prompts_bytes(engine):
    cold, blocks = cases.cache_prefix(engine)
    engine.mix_up(cases.other_prompts_block(engine), blocks[-1])
    engine.expect_same(engine.ask(engine.prefix, tokens=2), cold)


def test_with_the_setting_off_the_answer_is_wrong(host):
    with pytest.raises(HostError, match=r"AssertionError: request \d+:: got"):
        run(host, "dense", [wrong_answer_from_another_prompts_bytes], settings=UNVERIFIED)


@pytest.mark.parametrize(
    "case",
    [
        cases.sound_copy_of_an_evicted_block,
        cases.front_end_asks_after_the_error,
        cases.interrupted_check,
    ],
)
def test_awkward_moments(cpu_host, case):
    run(cpu_host, "dense", [case])
