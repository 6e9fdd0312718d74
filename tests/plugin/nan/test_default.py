"""With no setting, recovery is on where it can work. Elsewhere the engine starts, and says why."""

import pytest
import torch

import kvscrub
from kvscrub.adapters.logits import LogitsGuard
from kvscrub.cuda import reader
from kvscrub.cuda.logits import CudaLogitsGuard
from kvscrub.plugin.engine.recovery.report import FAILURES_TO_SUSPECT_MODEL
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.worker.logits_self_test import find_wrong_check
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.nan_engine import expect, options_for, run_cases
from tests.engines.nans import ABORT, BAD_TOKEN, BY_DEFAULT, RECOVER, UNCHECKED
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE, RUNNERS, needs_0_35, selecting
from tests.plugin.nan import cases

PROMPT = [9, 10, 11]
STRICT = {"KVSCRUB_STRICT": "on"}


def assert_off(status, reason):
    assert (status["on_nan"], status["nan_requests"]) == ("off", {})
    assert status["details"]["nan_recovery"].startswith("off, because ")
    assert reason in status["details"]["nan_recovery"]
    assert status["details"].keys().isdisjoint(["nan_search", "nan_graphs"])


@pytest.mark.hooks
def test_a_damaged_prefix_is_recomputed(cpu_host):
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense"), [cases.damaged_prefix]
    status = cpu_host.run(run_cases, *arguments, environment=BY_DEFAULT)
    assert (status["on_nan"], "nan_recovery" in status["details"]) == ("recover", False)
    assert "bytes per block. NaN recovery is on." in cpu_host.last_log


def fail_on_bad_prompts_between_sound_ones(engine):
    for _ in range(FAILURES_TO_SUSPECT_MODEL):
        engine.ask([BAD_TOKEN, 11], tokens=1)
        engine.ask(PROMPT, tokens=1)


def fail_on_a_nan_in_the_weights(engine):
    engine.driver.worker.model_runner.model.model.norm.weight.data[0] = torch.nan
    with engine.expecting(failed=2 * FAILURES_TO_SUSPECT_MODEL):
        for token in range(2 * FAILURES_TO_SUSPECT_MODEL):
            engine.ask([10 + token], tokens=1)


@pytest.mark.parametrize(
    ("case", "lines"),
    [(fail_on_bad_prompts_between_sound_ones, 0), (fail_on_a_nan_in_the_weights, 1)],
)
def test_one_line_says_what_to_suspect_if_every_request_fails(cpu_host, case, lines):
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense"), [case]
    cpu_host.run(run_cases, *arguments, environment=BY_DEFAULT)
    assert cpu_host.last_log.count("suspect the model and not the cache") == lines


def with_a_check_that_flags_nothing(patches):
    patches.setattr(CudaLogitsGuard, "replace_and_flag_nans", lambda _, rows: bytes(len(rows)))


def with_a_check_that_cannot_be_built(patches):
    patches.setattr(CudaLogitsGuard, "__init__", lambda *_: 1 / 0)


def with_a_search_that_finds_nothing(patches):
    patches.setattr(reader, "find_non_finite", lambda view, ids: ids[:0])


def with_no_change(patches):
    pass


def serve(model, options, change):
    with pytest.MonkeyPatch.context() as patches:
        change(patches)
        with driving(model, options, watched=False) as driver:
            return driver.ask(PROMPT)[0], driver.status


@pytest.mark.parametrize(
    ("change", "environment", "reason"),
    [
        (with_a_check_that_flags_nothing, STRICT, "logits failed its self-test: it did not flag"),
        (with_a_check_that_cannot_be_built, {}, "raised ZeroDivisionError"),
        (with_a_search_that_finds_nothing, STRICT, "search for NaN failed its self-test"),
        (with_no_change, UNCHECKED, "KVSCRUB_ON_NAN is off"),
    ],
)
def test_the_engine_serves_without_it_and_is_protected(cpu_host, change, environment, reason):
    options = cpu_host.engine_defaults
    answer, status = cpu_host.run(
        serve, cpu_host.model("dense"), options, change, environment=environment
    )
    assert_off(status, reason)
    assert status["settings"]["on_nan"] == "off"
    assert f"per block. NaN recovery is {status['details']['nan_recovery']}." in cpu_host.last_log
    assert (status["protected"], status["limits"]) == (True, [])
    assert [answer] == cpu_host.transformers_answers("dense", [PROMPT])


@pytest.mark.parametrize(
    ("change", "setting"),
    [(with_a_check_that_flags_nothing, RECOVER), (with_a_search_that_finds_nothing, ABORT)],
)
def test_a_failed_self_test_stops_start_up_if_the_user_set_a_value(cpu_host, change, setting):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, change
    with pytest.raises(HostError, match=r"KVSCRUB_ON_NAN=\w+ cannot work.*failed its self-test"):
        cpu_host.run(serve, *arguments, environment=setting)


def start(model, options):
    with driving(model, options, watched=False) as driver:
        return driver.status


@pytest.mark.skipif(RELEASE < (0, 28), reason="this release has no such setting")
def test_it_gives_way_to_vllms_own_setting_unless_the_user_set_both(cpu_host):
    arguments = start, cpu_host.model("dense"), cpu_host.engine_defaults
    raising = {"VLLM_RAISE_ON_LOGIT_NANS": "1"}
    assert_off(cpu_host.run(*arguments, environment=raising), "VLLM_RAISE_ON_LOGIT_NANS asks")
    assert cpu_host.run(*arguments, environment=raising | RECOVER)["on_nan"] == "recover"


def test_it_is_off_where_kvscrub_is_disabled(cpu_host):
    connector = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    status = cpu_host.run(start, cpu_host.model("dense"), options)
    assert_off(status, "DecodeBenchConnector")
    assert "NaN recovery is off too" in cpu_host.last_log


def bypass_compute_logits(model, options):
    """A plugin replaces the method after start-up, and does not call the one that was there."""
    with driving(model, options, watched=False) as driver:
        model = driver.worker.model_runner.model
        model.compute_logits = lambda hidden: model.logits_processor(model.lm_head, hidden)
        return driver.ask(PROMPT)[0], driver.status


@needs_0_35
def test_a_step_that_gets_its_logits_another_way_turns_it_off(cpu_host):
    arguments = bypass_compute_logits, cpu_host.model("dense"), cpu_host.engine_defaults
    answer, status = cpu_host.run(*arguments)
    assert cpu_host.last_log.count("has turned NaN recovery off") == 1
    assert_off(status, "no call of compute_logits")
    assert [answer] == cpu_host.transformers_answers("dense", [PROMPT])
    with pytest.raises(HostError, match="no call of compute_logits"):
        cpu_host.run(*arguments, environment=RECOVER)


def serve_with_a_faulty_second_rank(model, options):
    from vllm.distributed import get_tensor_model_parallel_rank

    find = reader.find_non_finite

    def find_on_first_rank(view, ids):
        return ids[:0] if get_tensor_model_parallel_rank() else find(view, ids)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(reader, "find_non_finite", find_on_first_rank)
        with scenarios.engine(model, options | {"tensor_parallel_size": 2}) as llm:
            return scenarios.answers_of(scenarios.generate(llm, [PROMPT])), kvscrub.status(llm)


@pytest.mark.long
def test_one_ranks_failure_turns_it_off_on_all(cpu_host):
    options = cpu_host.engine_defaults | {"distributed_executor_backend": "mp"}
    answers, (first, second) = cpu_host.run(
        serve_with_a_faulty_second_rank,
        cpu_host.model("dense"),
        options,
        environment=FORKED | selecting(RUNNERS[-1]),
    )
    assert_off(first, "search for NaN failed")
    assert_off(second, "search for NaN failed")
    assert answers == cpu_host.transformers_answers("dense", [PROMPT])


def repeat_the_test_of_the_search(model, options):
    with driving(model, options) as driver, torch.inference_mode():
        for _, blocks in driver.checker.blocks():
            blocks.random_(256)
        before = driver.bytes
        expect(call_workers(driver.llm, worker_calls.check_can_handle_nans), [None], "the faults")
        return driver.bytes == before


def test_the_self_test_leaves_a_hybrids_cache_as_it_was(host):
    arguments = host.model("doubled_mamba2_hybrid"), host.engine_defaults
    assert host.run(repeat_the_test_of_the_search, *arguments)


@pytest.mark.parametrize(
    ("is_bad", "fault"),
    [
        (lambda logits: ~(logits < torch.inf), None),
        (torch.isnan, "did not flag"),
        (torch.isposinf, "did not flag"),
        (lambda logits: ~logits.isfinite(), "did not flag"),
        (lambda logits: (~(logits < torch.inf)).any(1, True).expand_as(logits), "did not replace"),
    ],
)
def test_the_self_test_passes_only_an_exact_check_of_the_logits(is_bad, fault):
    class Guard(LogitsGuard):
        def _replace(self, logits):
            bad = is_bad(logits)
            logits.masked_fill_(bad, 0)
            return bad

    device, random_state = torch.device("cpu"), torch.get_rng_state()
    found = find_wrong_check(Guard(device), device, torch.bfloat16, 100)
    assert fault in found if fault else found is None
    assert torch.get_rng_state().equal(random_state)
