"""Both offloading connectors, with a pool so small that each request takes the last one's blocks.

The judge is an engine with no connector, which gets the same hits from its own prefix cache. A
tiny model's tokens can survive an erased prefix, so the log-probabilities are compared.
"""

from contextlib import nullcontext

import pytest
import torch

from kvscrub.plugin.compat.load_streams import streams_that_must_wait
from kvscrub.plugin.compat.worker import worker_connector as connector_of_worker
from kvscrub.plugin.worker.connector import TransferOrder
from tests.engines import scenarios
from tests.engines.corruption import BY_DEFAULT, UNVERIFIED
from tests.engines.driver import driving
from tests.engines.models import INTERPRETED
from tests.engines.offloading import (
    OFFLOADING,
    SIMPLE,
    THIRD_PARTY,
    _OffloadingWorker,
    connector_config,
    offload_to_host_memory,
)
from tests.engines.releases import (
    ALIGNED_STATE,
    RELEASE,
    RUNNERS,
    needs_0_36,
    selecting,
    skip_unless_served,
)

NUM_PROMPTS = 3
STALL_CYCLES = 60_000_000
"""About 35 ms on an H100."""
TOLERANCE = 0.01


def stall_before_each_step(driver):
    """Keep the clear in the stream's queue, so that a load that does not wait overtakes it."""
    execute_model = driver.worker.execute_model

    def stall_then_execute(step):
        torch.cuda._sleep(STALL_CYCLES)
        output = execute_model(step)
        if not step.total_num_scheduled_tokens:
            # Such a step waits for nothing, and the driver would run out of steps during a stall.
            # The load is already submitted, so this wait does not order it after the clear.
            torch.cuda.current_stream().synchronize()
        return output

    driver.worker.execute_model = stall_then_execute


def ask_twice(model, options, length, plant=None):
    """Returns the second answers with their hits, the poison in held blocks, and the status."""
    with pytest.MonkeyPatch.context() as patches:
        if INTERPRETED:
            offload_to_host_memory(patches)
        if plant:
            plant(patches)
        with driving(model, options, watched=False) as driver:
            driver.checker.poison()
            if not INTERPRETED:
                stall_before_each_step(driver)
            prompts = [scenarios.random_prompt(seed, length) for seed in range(NUM_PROMPTS)]
            answers, poisoned = [], set()
            for name, prompt in enumerate(prompts * 2):
                driver.add(str(name), prompt, logprobs=0)
                driver.step_until(lambda name=name: driver.tokens(str(name)))
                poisoned |= driver.poisoned
                driver.finish()
                answers.append(
                    (*driver.answer(str(name)), driver.outputs[str(name)].num_cached_tokens)
                )
            return answers[NUM_PROMPTS:], poisoned, driver.status


def compare(host, name, connector, runner, asynchronous, mode, plant=None, settings=UNVERIFIED):
    """Returns how many answers are wrong, with the rest of what `ask_twice` returns."""
    options = host.engine_defaults | {"enable_prefix_caching": True}
    options |= {"async_scheduling": asynchronous, "max_model_len": 48}
    # One request of two full blocks and a part of a third fills the pool.
    length, pool = 37, 4
    if name == "mamba2_hybrid":
        options |= ALIGNED_STATE
        length, pool = 37, 7
    model, environment = host.model(name), selecting(runner) | {"KVSCRUB_MODE": mode}
    # Checksums would repair what a planted race does.
    environment |= settings if plant else {}
    roomy = options | {"num_gpu_blocks_override": 40}
    right, _, _ = host.run(ask_twice, model, roomy, length, environment=environment)
    options |= {"num_gpu_blocks_override": pool, "kv_transfer_config": connector_config(connector)}
    answers, *rest = host.run(ask_twice, model, options, length, plant, environment=environment)
    print(right, answers, sep="\n")
    # Stock vLLM 0.30's `SimpleCPUOffloadConnector` misses one of a hybrid's prompts.
    allowed_misses = int((RELEASE, connector, name) == ((0, 30), SIMPLE, "mamba2_hybrid"))
    # A load that is found to be corrupt is no hit.
    assert sum(not hit for _, _, hit in answers) <= allowed_misses or settings is BY_DEFAULT
    wrong = sum(
        ours[:2] != (tokens, pytest.approx(log_probabilities, abs=TOLERANCE))
        for ours, (tokens, log_probabilities, _) in zip(answers, right, strict=True)
    )
    return wrong, *rest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("connector", "name", "asynchronous", "mode"),
    [
        (OFFLOADING, "dense", True, "allocate"),
        slow(OFFLOADING, "mamba2_hybrid", False, "free"),
        slow(SIMPLE, "dense", False, "free"),
        slow(SIMPLE, "mamba2_hybrid", True, "allocate"),
    ],
)
def test_a_hit_in_the_connector_gives_the_answer_of_a_local_hit(
    host, connector, name, asynchronous, mode, runner
):
    skip_unless_served(name, runner)
    wrong, poisoned, status = compare(host, name, connector, runner, asynchronous, mode)
    assert (wrong, poisoned) == (0, set())
    assert (status["protected"], status["details"]["connector"]) == (True, connector)


def no_fence_and_no_wait(patches):
    patches.setattr(TransferOrder, "flush_stores", lambda order, step: nullcontext())
    no_wait(patches)


@pytest.mark.cuda
def test_without_the_fence_and_the_wait_the_answers_are_wrong(gpu_host):
    arguments = "dense", SIMPLE, "V2", False, "allocate", no_fence_and_no_wait
    wrong, _, _ = compare(gpu_host, *arguments)
    assert wrong


@pytest.mark.cuda
def test_checksums_repair_the_loads_that_this_race_erases(gpu_host):
    arguments = "dense", SIMPLE, "V2", False, "allocate", no_fence_and_no_wait, BY_DEFAULT
    wrong, _, status = compare(gpu_host, *arguments)
    assert (wrong, bool(status["corrupt_blocks"]["load"])) == (0, True)


def no_wait(patches):
    patches.setattr(TransferOrder, "make_loads_wait", lambda order: None)


def no_wait_on_host(patches):
    patches.setattr(TransferOrder, "start_load_kv", lambda _, start, *a, **kw: start(*a, **kw))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("connector", "plant", "is_right"),
    [
        (SIMPLE, no_wait, False),
        (SIMPLE, no_wait_on_host, True),
        (OFFLOADING, no_wait_on_host, RELEASE >= (0, 28)),
    ],
)
def test_a_load_on_a_known_stream_needs_no_wait_on_the_host(gpu_host, connector, plant, is_right):
    wrong, _, _ = compare(gpu_host, "dense", connector, "V2", False, "allocate", plant)
    assert (not wrong) == is_right


def store_with_a_plugins_spec(model, options):
    """Returns the stores that were flushed and that ended, and the blocks that kept their data."""
    flushed = set()
    with pytest.MonkeyPatch.context() as patches:
        memory = offload_to_host_memory(patches)
        for flush in ("wait", "make_compute_wait"):
            patches.setattr(_OffloadingWorker, flush, lambda worker, jobs: flushed.update(jobs))
        with driving(model, options, watched=False) as driver:
            driver.start("stays", scenarios.random_prompt(0, 2), 12)
            driver.start("ends", scenarios.random_prompt(1, 37), 2)
            driver.step_until(lambda: len(driver.tokens("stays")) > 7)
            memory.is_hurried = True
            driver.step_until(lambda: len(driver.tokens("stays")) > 10)
            return flushed, memory.counts["stores"], driver.dirty - driver.held, driver.status


@pytest.mark.hooks
def test_free_mode_lets_a_store_end_if_a_flush_could_cancel_it(cpu_host):
    spec = {"spec_name": "SpecOfAPlugin", "spec_module_path": THIRD_PARTY}
    options = {"kv_transfer_config": connector_config(OFFLOADING, **spec)}
    options |= cpu_host.engine_defaults | {"enable_prefix_caching": False}
    flushed, stores, left, status = cpu_host.run(
        store_with_a_plugins_spec,
        cpu_host.model("dense"),
        options,
        environment={"KVSCRUB_MODE": "free"},
    )
    assert (flushed, stores, left) == (set(), 1, set())
    assert "a flush could cancel" in status["details"]["free_mode"]


def stall_each_store(patches):
    """Delay a store on its own stream, so that a clear that does not wait for it comes first."""
    from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyStream

    submit = TorchCopyStream.submit

    def stall_then_submit(stream, *args):
        if stream._engine.device_to_cpu:
            with torch.cuda.stream(stream._stream):
                torch.cuda._sleep(STALL_CYCLES)
        submit(stream, *args)

    patches.setattr(TorchCopyStream, "submit", stall_then_submit)


def serve_two_at_once(model, options, plant=None):
    """Returns their answers and the number of loads. In a small pool, one preempts the other."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import (
        OffloadingConnectorWorker,
    )

    start, loads = OffloadingConnectorWorker.start_kv_transfers, []

    def count_then_start(worker, metadata):
        loads.extend(metadata.load_jobs)
        start(worker, metadata)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(OffloadingConnectorWorker, "start_kv_transfers", count_then_start)
        (offload_to_host_memory if INTERPRETED else stall_each_store)(patches)
        if plant:
            plant(patches)
        with driving(model, options, watched=False) as driver:
            if not INTERPRETED:
                stall_before_each_step(driver)
            for seed in range(2):
                driver.add(str(seed), scenarios.random_prompt(seed, 31), 6, logprobs=0)
            driver.finish()
            return [driver.answer(str(seed)) for seed in range(2)], len(loads)


def is_right_after_a_preemption(host, plant=None):
    """The step that stores the preempted request's blocks also clears one for the other request."""
    options = host.engine_defaults | {"enable_prefix_caching": False, "async_scheduling": False}
    right, _ = host.run(serve_two_at_once, host.model("dense"), options)
    options |= {"num_gpu_blocks_override": 5, "max_model_len": 48}
    options["kv_transfer_config"] = connector_config(OFFLOADING, store_trigger="on_preemption")
    environment = UNVERIFIED if plant else {}
    arguments = host.model("dense"), options, plant
    answers, loads = host.run(serve_two_at_once, *arguments, environment=environment)
    assert loads == 1
    return answers == [(tokens, pytest.approx(values, abs=TOLERANCE)) for tokens, values in right]


@needs_0_36
def test_a_store_on_preemption_reads_its_blocks_before_they_are_cleared(host):
    assert is_right_after_a_preemption(host)


def no_flush_on_the_device(patches):
    patches.setattr(
        "vllm.v1.kv_offload.cpu.worker.CPUOffloadingWorker.make_compute_wait", lambda *_: None
    )


@needs_0_36
@pytest.mark.cuda
def test_without_the_flush_on_the_device_that_store_is_wrong(gpu_host):
    assert not is_right_after_a_preemption(gpu_host, no_flush_on_the_device)


def streams_to_wait_on(model, options):
    with scenarios.engine(model, options):
        return streams_that_must_wait(connector_of_worker())


@pytest.mark.cuda
def test_offloading_needs_no_added_wait_where_its_loads_follow_the_compute_stream(gpu_host):
    options = gpu_host.engine_defaults | {"kv_transfer_config": connector_config(OFFLOADING)}
    streams = gpu_host.run(streams_to_wait_on, gpu_host.model("dense"), options)
    assert streams == ([] if RELEASE >= (0, 28) else None)


def count_stores_of_requests_that_end_while_another_runs(model, options):
    with pytest.MonkeyPatch.context() as patches:
        memory = offload_to_host_memory(patches)
        memory.is_hurried = True
        with driving(model, options, watched=False) as driver:
            for seed, (length, tokens) in enumerate([(30, 3), (31, 2)]):
                driver.start(f"stays {seed}", [11, 12], 9)
                driver.start(f"ends {seed}", scenarios.random_prompt(seed, length), tokens)
                driver.finish()
            return memory.counts["stores"], driver.cleared("free")


@needs_0_36
def test_free_mode_drops_no_store_of_a_finished_requests_last_block(cpu_host):
    connector = connector_config(OFFLOADING, offload_prompt_only=False)
    options = {"enable_prefix_caching": False, "async_scheduling": True}
    options = cpu_host.engine_defaults | options | {"kv_transfer_config": connector}
    job = count_stores_of_requests_that_end_while_another_runs, cpu_host.model("dense"), options
    (stores, _), (stores_in_free_mode, cleared) = (
        cpu_host.run(*job, environment={"KVSCRUB_MODE": mode}) for mode in ("allocate", "free")
    )
    assert stores_in_free_mode == stores == 4
    assert cleared
