"""Nothing touches the cache while it is asleep or lent out, and clearing works afterwards."""

from contextlib import ExitStack

import pytest
import torch

import kvscrub
from kvscrub.plugin.worker.cache import CACHE_TAG
from tests.conftest import SMALL_GPU_ENGINE
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.host import Host, HostError
from tests.engines.offloading import OFFLOADING, connector_config, offload_to_host_memory
from tests.engines.reads import read
from tests.engines.releases import needs_0_35, needs_0_36
from tests.sources import source_of

PROMPT = scenarios.random_prompt(1, 18)
LONG_PROMPT = scenarios.random_prompt(2, 37)
FREE = {"KVSCRUB_MODE": "free"}


@pytest.fixture(scope="module")
def fresh_gpu_hosts(engine_environment, tmp_path_factory):
    """Each call gives a host and what stops it. The next host imports vLLM during the test."""

    def start():
        stack, scratch = ExitStack(), tmp_path_factory.mktemp("sleep")
        running = Host.running(
            engine_environment, scratch, SMALL_GPU_ENGINE, ["vllm.entrypoints.llm"]
        )
        return stack, stack.enter_context(running)

    waiting = [start()]

    def take():
        waiting.append(start())
        return waiting.pop(0)

    yield take
    waiting[0][0].close()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def host(request):
    """On a GPU, vLLM allows a process only one engine that can sleep."""
    if request.param == "cpu":
        yield request.getfixturevalue("cpu_host")
        return
    stack, fresh = request.getfixturevalue("fresh_gpu_hosts")()
    with stack:
        yield fresh


@pytest.fixture
def options(host, deployed):
    if host.has_gpu:
        return deployed | {"enable_sleep_mode": True}
    return deployed | {"worker_cls": "tests.engines.sleeper.SleepingWorker"}


@pytest.mark.hooks
def test_vllm_allocates_its_cache_under_the_tag_that_kvscrub_watches():
    assert f'tag="{CACHE_TAG}"' in source_of("vllm.v1.worker.gpu_worker")


def assert_cache_is_unavailable(engine, cause="asleep"):
    for call in (kvscrub.reset, kvscrub.audit, lambda llm: llm.collective_rpc("clear_kv_cache")):
        with pytest.raises(kvscrub.KVScrubError, match=cause):
            call(engine.llm)
    assert read(engine, {0: [1]}) is None


def assert_clearing_works(engine):
    engine.checker.poison()
    answer, hit = engine.ask(PROMPT)
    assert (hit, engine.checker.report.stale) == (0, set())
    assert (engine.dirty - engine.cached).isdisjoint(engine.checker.report.handed_out[-2:])
    kvscrub.reset(engine.llm)
    assert engine.dirty == set()
    return answer


def sleep_and_wake(model, options, level):
    with driving(model, options) as engine:
        llm = engine.llm
        engine.start("running", PROMPT, 9)
        engine.abort("running")
        assert engine.cached
        freed_before, num_losses = engine.cleared("free"), read(engine, {0: [1]}).num_losses

        llm.sleep(level)
        assert engine.cleared("free") == freed_before + 1, "the cached block went with its data"
        assert_cache_is_unavailable(engine)
        llm.wake_up(["weights"])
        if level == 2:
            llm.collective_rpc("reload_weights")
        assert llm.reset_prefix_cache()
        assert_cache_is_unavailable(engine)
        llm.wake_up(["kv_cache"])
        assert read(engine, {0: [1]}).num_losses == num_losses + 1
        return assert_clearing_works(engine)


@pytest.mark.hooks
@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_wake(host, options, level):
    answer = host.run(sleep_and_wake, host.model("dense"), options, level, environment=FREE)
    assert [answer] == host.transformers_answers("dense", [PROMPT])


def free_blocks_behind_sleeping_workers(model, options):
    with driving(model, options) as engine:
        engine.start("running", PROMPT, 9)
        engine.llm.collective_rpc("sleep")
        engine.abort("running")
        assert engine.llm.reset_prefix_cache()
        # vLLM follows an abort with a step that has no tokens. The checker must not read the cache.
        with engine.checker.not_checking():
            engine.step()
        assert engine.cleared("free") == 0
        assert_cache_is_unavailable(engine)

        engine.llm.collective_rpc("wake_up")
        engine.llm.reset_prefix_cache()
        assert engine.cleared("free") == 2
        return assert_clearing_works(engine)


def test_workers_can_be_put_to_sleep_without_the_engine(host, options):
    arguments = host.model("dense"), options | {"async_scheduling": False}
    answer = host.run(free_blocks_behind_sleeping_workers, *arguments, environment=FREE)
    assert [answer] == host.transformers_answers("dense", [PROMPT])


def fail_after_unmapping(model, options):
    from tests.engines.sleeper import SleepingWorker

    def sleep_and_fail(worker, level):
        unmap(worker)
        raise MemoryError

    unmap = SleepingWorker.sleep
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(SleepingWorker, "sleep", sleep_and_fail)
        with driving(model, options) as engine:
            with pytest.raises(MemoryError):
                engine.llm.sleep(1)
            assert_cache_is_unavailable(engine)


@pytest.mark.parametrize("host", ["cpu"], indirect=True)
def test_a_sleep_that_fails_may_still_have_taken_the_cache(host, options):
    host.run(fail_after_unmapping, host.model("dense"), options)


def start_with_sleep_renamed(model, options):
    from vllm.platforms import current_platform

    from tests.engines.sleeper import SleepingWorker

    scenarios.prepare_vllm()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(type(current_platform), "is_sleep_mode_available", lambda self: True)
        for worker_class in SleepingWorker.__mro__:
            if "sleep" in vars(worker_class):
                patches.delattr(worker_class, "sleep")
        with driving(model, options | {"enable_sleep_mode": True}):
            pass


@pytest.mark.parametrize("host", ["cpu"], indirect=True)
def test_a_sleep_mode_that_cannot_be_watched_stops_start_up(host, options):
    with pytest.raises(HostError, match=r"it has no SleepingWorker\.sleep"):
        host.run(start_with_sleep_renamed, host.model("dense"), options)


def leave_the_context_with_the_cache_released(model, options):
    with driving(model, options) as engine:
        with kvscrub.empty_cache(engine.llm):
            engine.core.release_kv_cache_memory()
        assert engine.core.is_scheduler_paused()
        assert_cache_is_unavailable(engine)
        engine.llm.wake_up()
        return assert_clearing_works(engine)


@needs_0_35
def test_the_context_does_not_resume_without_a_cache(host, options):
    arguments = host.model("dense"), options
    answer = host.run(leave_the_context_with_the_cache_released, *arguments, environment=FREE)
    assert "kvscrub leaves the engine paused" in host.last_log
    assert [answer] == host.transformers_answers("dense", [PROMPT])


def lend_the_cache(model, options):
    with driving(model, options) as engine:
        cache = engine.worker.model_runner.extensible_kv_cache
        with kvscrub.empty_cache(engine.llm):
            assert engine.worker._kv_cache_reclaimable
            # As an update does that is short of memory.
            cache.release_physical()
            assert_cache_is_unavailable(engine, "lent to a weight update")
            cache.recommit()
        assert not engine.worker._kv_cache_reclaimable
        return assert_clearing_works(engine)


@needs_0_35
@pytest.mark.parametrize("host", [pytest.param("gpu", marks=pytest.mark.cuda)], indirect=True)
def test_a_cache_lent_to_a_weight_update(host, deployed):
    answer = host.run(lend_the_cache, host.model("dense"), deployed, environment=FREE)
    assert [answer] == host.transformers_answers("dense", [PROMPT])


def is_null_block_zero(engine):
    return not any(blocks[0].any() for _, blocks in engine.checker.snapshot())


def warm_up_with_nans(model, options):
    from tests.engines.sleeper import SleepingWorker

    warm_up = SleepingWorker.compile_or_warm_up_model

    def warm_up_then_fill(worker):
        times = warm_up(worker)
        worker.wake_up()
        return times

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(SleepingWorker, "compile_or_warm_up_model", warm_up_then_fill)
        with driving(model, options) as engine:
            assert is_null_block_zero(engine)
            SleepingWorker.wake_up(engine.worker)
            assert not is_null_block_zero(engine)
            engine.worker.model_runner.capture_model()
            assert is_null_block_zero(engine)


@pytest.mark.hooks
@pytest.mark.parametrize("host", ["cpu"], indirect=True)
def test_the_null_block_is_zero_after_start_up_and_graph_capture(host, options):
    host.run(warm_up_with_nans, host.model("dense"), options)


def sleep_behind_the_engines_back(model, options):
    with driving(model, options) as engine:
        llm, worker = engine.llm, engine.worker
        right, _ = engine.ask(LONG_PROMPT, 6)
        assert engine.ask(LONG_PROMPT, 6) == (right, 32)

        llm.collective_rpc("sleep")
        llm.collective_rpc("wake_up")
        assert is_null_block_zero(engine)
        assert engine.ask(LONG_PROMPT, 6) == (right, 0)

        # A framework that owns the workers calls them itself, and may keep requests running.
        engine.start("running", LONG_PROMPT, 6)
        engine.core.pause_scheduler("keep", clear_cache=False)
        worker.sleep()
        worker.wake_up()
        engine.core.resume_scheduler()
        engine.finish()
        assert engine.tokens("running") == right

        with pytest.MonkeyPatch.context() as patches:
            wake_up, calls = type(worker).wake_up, []
            patches.setattr(type(worker), "wake_up", lambda *args: calls.append(wake_up(*args)))
            worker.sleep()
            worker.wake_up()
        assert len(calls) == 1, "a method that the class was given after start-up"
        assert engine.ask(LONG_PROMPT, 6) == (right, 0)


def allowing_sleep_mode(scenario, model, options):
    from vllm.platforms import current_platform

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(type(current_platform), "is_sleep_mode_available", lambda self: True)
        scenario(model, options | {"enable_sleep_mode": True})


@pytest.mark.hooks
def test_no_request_reads_what_the_workers_lost_in_sleep(host, options):
    host.run(allowing_sleep_mode, sleep_behind_the_engines_back, host.model("dense"), options)


def sleep_with_stores_on_preemption(model, options):
    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches)
        with driving(model, options, watched=False) as engine:
            engine.start("first", LONG_PROMPT, 6)
            engine.start("second", PROMPT, 6)
            engine.llm.collective_rpc("sleep")
            engine.llm.collective_rpc("wake_up")
            engine.finish()
            return [engine.tokens("first"), engine.tokens("second")]


@needs_0_36
@pytest.mark.parametrize("host", ["cpu"], indirect=True)
def test_a_connector_does_not_store_what_the_workers_lost_in_sleep(host, options):
    """A step has room to resume only one request, so the connector would store the other."""
    options |= {"kv_transfer_config": connector_config(OFFLOADING, store_trigger="on_preemption")}
    options |= {"enable_chunked_prefill": True, "max_num_batched_tokens": 32}
    tokens = host.run(sleep_with_stores_on_preemption, host.model("dense"), options)
    assert tokens == host.transformers_answers("dense", [LONG_PROMPT, PROMPT], 6)


def poll_and_add_a_request_while_asleep(model, options):
    with driving(model, options, watched=False) as engine, pytest.MonkeyPatch.context() as patches:
        poll, layer = engine.core.kvscrub_recent_status, next(iter(engine.layers.values()))
        assert poll()[0]["protected"]
        engine.llm.sleep(1)
        # As vLLM's executor that checkpoints its workers does.
        patches.setattr(engine.core.model_executor, "collective_rpc", lambda *_, **__: 1 / 0)
        engine.add("waiting", PROMPT)
        assert poll()[0]["protected"]
        patches.undo()

        engine.abort("waiting")
        layer.kv_cache = layer.kv_cache[1:]
        engine.llm.wake_up()
        assert not poll()[0]["protected"]


@pytest.mark.parametrize("host", ["cpu"], indirect=True)
def test_sleeping_workers_are_not_asked_and_woken_ones_are(host, options):
    host.run(allowing_sleep_mode, poll_and_add_a_request_while_asleep, host.model("dense"), options)


def order_of_wait_and_unmapping(model, options):
    with pytest.MonkeyPatch.context() as patches, driving(model, options) as engine:
        events = []
        patches.setattr(torch.cpu, "synchronize", lambda device=None: events.append("wait"))
        patches.setattr(type(engine.worker), "_protect_cache", lambda *_: events.append("unmap"))
        engine.worker.sleep()
        engine.worker.discard([CACHE_TAG])
        return events.copy()


def test_a_queued_read_ends_before_the_cache_is_unmapped(cpu_host):
    options = cpu_host.engine_defaults | {"worker_cls": "tests.engines.sleeper.SleepingWorker"}
    events = cpu_host.run(order_of_wait_and_unmapping, cpu_host.model("dense"), options)
    assert events == ["wait", "unmap"] * 2
