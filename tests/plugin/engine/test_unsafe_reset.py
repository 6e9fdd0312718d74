"""A reset that cannot be made safe names the cause, clears no byte, and disturbs no request."""

import re
from contextlib import nullcontext

import pytest

import kvscrub
from kvscrub.integration.connectors import Reset
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.sinks import static_sink_layers

FIRST, RUNNING = scenarios.random_prompt(1, 17), scenarios.random_prompt(2, 5)
TOKENS = 4
SLOW_SENDER = {
    "kv_connector": "SlowSender",
    "kv_connector_module_path": "tests.engines.slow_sender",
    "kv_role": "kv_producer",
}


def assert_refused(engine, cause, **options):
    before = engine.bytes, engine.cached, engine.held, len(engine.scheduler.running)
    with pytest.raises(kvscrub.KVScrubError, match=f"kvscrub cannot reset the cache: .*{cause}"):
        kvscrub.reset(engine.llm, **options)
    assert (engine.bytes, engine.cached, engine.held, len(engine.scheduler.running)) == before
    assert not engine.core.is_scheduler_paused()


def reset_around_a_transfer(model, options):
    from tests.engines.slow_sender import SlowSender

    with driving(model, options) as engine, pytest.MonkeyPatch.context() as patches:
        # The send that this test leaves stalled must not reach the host's next engine.
        patches.setattr(SlowSender, "_sending", set())
        patches.setattr(SlowSender, "is_stalled", True)
        engine.ask(FIRST, 1)
        engine.start("running", RUNNING, TOKENS)
        assert_refused(engine, "a KV transfer holds 2 of its blocks")
        assert_refused(engine, "a KV transfer holds 2 of its blocks", abort=True)

        patches.setattr(SlowSender, "is_stalled", False)
        engine.step_until(lambda: len(engine.scheduler.requests) == 1)
        with pytest.MonkeyPatch.context() as without_reset:
            without_reset.delattr(SlowSender, "reset_cache")
            assert_refused(engine, "may still be storing the running requests' blocks")

        patches.setattr(SlowSender, "can_reset", False)
        before = engine.bytes
        with pytest.raises(kvscrub.KVScrubError, match="connector"):
            kvscrub.reset(engine.llm, abort=True)
        assert engine.bytes == before

        patches.setattr(SlowSender, "can_reset", True)
        assert kvscrub.audit(engine.llm)["free_with_data"]
        kvscrub.reset(engine.llm)
        assert engine.dirty == set()
        assert (engine.status["protected"], engine.status["backend"]) == (False, "cuda")
        engine.finish()

        engine.start("aborted", RUNNING, TOKENS)
        patches.setattr(SlowSender, "is_stalled", True)
        kvscrub.reset(engine.llm, abort=True)
        assert engine.dirty == set()
        return engine.tokens("running")


@pytest.mark.hooks
def test_with_a_connector_a_reset_waits_for_transfers(cpu_host):
    options = cpu_host.engine_defaults | {"kv_transfer_config": SLOW_SENDER}
    answer = cpu_host.run(reset_around_a_transfer, cpu_host.model("dense"), options)
    assert [answer] == cpu_host.transformers_answers("dense", [RUNNING], TOKENS)


def reset_beside_a_running_request(model, options, cause):
    with driving(model, options) as engine:
        engine.start("running", RUNNING, TOKENS)
        assert_refused(engine, cause)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_member_of_a_multi_connector_that_cannot_stop_storing(cpu_host, tmp_path, depth):
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    for _ in range(depth):
        connector = {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": [connector]},
        }
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    cause = "ExampleConnector may still be storing"
    cpu_host.run(reset_beside_a_running_request, cpu_host.model("dense"), options, cause)


def reset_beside_streamed_input(model, options):
    from vllm.v1.request import Request

    with driving(model, options) as engine:
        for has_next_input, cause in [(False, "more streamed input"), (True, "its turn")]:
            engine.add("session", RUNNING, 1)
            (request,) = engine.scheduler.requests.values()
            # Only an AsyncLLM's front end can ask for this.
            request.resumable = True
            engine.step_until(lambda: engine.scheduler.num_waiting_for_streaming_input)
            if has_next_input:
                sampling = request.sampling_params
                more = Request(request.request_id, FIRST, sampling, None, resumable=True)
                engine.scheduler.add_request(more)
            assert_refused(engine, f"request session.* holds blocks while it waits for {cause}")
            kvscrub.reset(engine.llm, abort=True)
            assert not engine.scheduler.requests
        return engine.dirty, engine.held


@pytest.mark.hooks
def test_a_session_of_streamed_input_that_is_not_running_must_be_aborted(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    assert cpu_host.run(reset_beside_streamed_input, *arguments) == (set(), set())


def reset_around_a_load(model, options):
    from tests.engines.slow_loader import SlowLoader

    with driving(model, options) as engine, pytest.MonkeyPatch.context() as patches:
        engine.add("loaded", FIRST)
        engine.step_until(lambda: engine.held)
        assert_refused(engine, "a KV transfer holds 1 of its blocks", abort=True)

        patches.setattr(SlowLoader, "is_load_stalled", False)
        engine.step_until(lambda: engine.scheduler.finished_recving_kv_req_ids)
        assert_refused(engine, "request loaded.* holds blocks while it waits for its turn")
        kvscrub.reset(engine.llm, abort=True)
        return engine.dirty, engine.held


def test_a_load_that_has_ended_is_not_blamed(cpu_host):
    connector = {
        "kv_connector": "SlowLoader",
        "kv_connector_module_path": "tests.engines.slow_loader",
        "kv_role": "kv_consumer",
    }
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    assert cpu_host.run(reset_around_a_load, cpu_host.model("dense"), options) == (set(), set())


def reset_strictly(model, options):
    from tests.engines.slow_sender import SlowSender

    cause = "KVSCRUB_STRICT is on, and .*SlowSender"
    with driving(model, options) as engine, pytest.MonkeyPatch.context() as patches:
        engine.start("running", RUNNING, TOKENS)
        with pytest.MonkeyPatch.context() as without_reset:
            without_reset.delattr(SlowSender, "reset_cache")
            assert_refused(engine, f"{cause} has no reset_cache", abort=True)
        assert_refused(engine, f"{cause} is not known to empty", abort=True)

        # From here on it is like a connector whose row says that its reset works.
        patches.setattr(ConnectorPlan, "reset_of", lambda plan, member: Reset.EMPTIES)
        before = engine.bytes
        for answer in (None, False):
            patches.setattr(SlowSender, "can_reset", answer)
            with pytest.raises(kvscrub.KVScrubError, match=f"{cause} did not confirm"):
                kvscrub.reset(engine.llm, abort=True)
            # Data-parallel engines all pass this stage before any of them clears.
            engine.core.kvscrub_pause("stages")
            assert re.search(cause, engine.core.kvscrub_reset_prefix_cache(False))
            engine.core.kvscrub_resume("stages")
        assert engine.bytes == before

        patches.setattr(SlowSender, "can_reset", True)
        assert kvscrub.reset(engine.llm)["connectors_not_reset"] == []
        assert engine.dirty == set()
        engine.finish()
        return engine.tokens("running")


@pytest.mark.parametrize("in_multi", [False, True], ids=["alone", "in a MultiConnector"])
def test_strict_mode_refuses_to_leave_a_connectors_store(cpu_host, in_multi):
    connector = SLOW_SENDER
    if in_multi:
        connector = {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"connectors": [connector]},
        }
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    arguments = cpu_host.model("dense"), options
    vouched = {"KVSCRUB_ORDERED_CONNECTORS": "tests.engines.slow_sender.SlowSender"}
    answer = cpu_host.run(
        reset_strictly, *arguments, environment=vouched | {"KVSCRUB_STRICT": "on"}
    )
    assert [answer] == cpu_host.transformers_answers("dense", [RUNNING], TOKENS)


def resume_in_the_middle(model, options):
    with driving(model, options) as engine:
        engine.start("running", RUNNING, TOKENS)
        pause = engine.core.kvscrub_pause

        def pause_then_resume(caller_id):
            pause(caller_id)
            engine.core.resume_scheduler()

        engine.core.kvscrub_pause = pause_then_resume
        assert_refused(engine, "another caller resumed the engine")


def test_an_engine_that_another_caller_resumes_is_not_cleared(cpu_host):
    cpu_host.run(resume_in_the_middle, cpu_host.model("dense"), cpu_host.engine_defaults)


def try_everything(model, options, cause, with_sinks=False):
    with static_sink_layers() if with_sinks else nullcontext(), driving(model, options) as engine:
        engine.start("running", RUNNING, TOKENS)
        assert_refused(engine, cause)
        with pytest.raises(kvscrub.KVScrubError, match=f"cannot audit the cache: .*{cause}"):
            kvscrub.audit(engine.llm)
        if with_sinks:
            with pytest.raises(kvscrub.KVScrubError, match=cause):
                engine.llm.collective_rpc("clear_kv_cache")
        return hasattr(engine.worker, "clear_kv_cache")


def test_static_sink_blocks_are_never_reset(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    assert cpu_host.run(try_everything, *arguments, "static sink blocks", with_sinks=True)


def test_with_the_plugin_off_the_error_says_so(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, "KVSCRUB_MODE is off"
    assert not cpu_host.run(try_everything, *arguments, environment={"KVSCRUB_MODE": "off"})
