"""New weights arrive with no call of kvscrub. The judge is Transformers, with the same weights."""

import threading
import time
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from kvscrub.plugin.engine.keys import versions
from kvscrub.plugin.worker import weights as watcher
from tests.engines import scenarios, vision
from tests.engines.driver import driving
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE
from tests.engines.weights import KEEP, NEW, OLD, Checkpoints, ask, load, write_in_place
from tests.examples import support
from tests.examples.test_rl_colocated import SLEEPING

PROMPT = scenarios.random_prompt(1, 34)
CACHING = {"enable_prefix_caching": True, "num_gpu_blocks_override": 40}
INPROC = {"weight_transfer_config": {"backend": "inproc"}} if RELEASE >= (0, 36) else {}


def by_reload(driver, checkpoints, name):
    driver.llm.collective_rpc("reload_weights", kwargs={"weights_path": checkpoints.folder(name)})


def by_load_weights(driver, checkpoints, name):
    for tensor in checkpoints.tensors(name):
        load(driver, [tensor])


def by_the_runner(driver, checkpoints, name):
    driver.worker.model_runner.reload_weights(weights_iterator=iter(checkpoints.tensors(name)))


def by_a_call_of_ones_own(driver, checkpoints, name):
    driver.llm.apply_model(partial(write_in_place, tensors=checkpoints.tensors(name)))


def in_a_pause(driver, checkpoints, name):
    driver.core.pause_scheduler("keep", clear_cache=False)
    write_in_place(driver.worker.get_model(), checkpoints.tensors(name))
    driver.core.resume_scheduler()


def by_weight_transfer(driver, checkpoints, name):
    driver.llm.start_weight_update()
    for tensor in checkpoints.tensors(name):
        driver.llm.update_weights({"update_info": {"weights": [tensor]}})
    driver.llm.finish_weight_update()


WAYS = [by_load_weights, by_a_call_of_ones_own, in_a_pause, by_the_runner, by_reload]
WAYS += [by_weight_transfer] * bool(INPROC)


def count_reads(patches):
    reads, digest_of = [], watcher.digest_of
    patches.setattr(watcher, "digest_of", lambda tensors: reads.append(1) or digest_of(tensors))
    return reads


def update_in_each_way(model, options, ways):
    """For each: the first request's hit, whether it is right, the next one's hit, and the reads."""
    checkpoints, results = Checkpoints(model), {}
    with driving(model, options, watched=False) as driver, pytest.MonkeyPatch.context() as patches:
        reads = count_reads(patches)
        for index, way in enumerate(ways):
            prompt, name = scenarios.random_prompt(index, 34), (NEW, OLD)[index % 2]
            ask(driver, prompt)
            reads.clear()
            way(driver, checkpoints, name)
            first, second = ask(driver, prompt), ask(driver, prompt)
            hits = first.num_cached_tokens, second.num_cached_tokens
            results[way.__name__] = *hits, checkpoints.is_answer_of(name, first), len(reads)
    return results


@pytest.mark.hooks
def test_no_way_to_update_leaves_a_hit_and_each_reads_the_weights_once(host):
    options = host.engine_defaults | CACHING | INPROC
    results = host.run(update_in_each_way, host.model(OLD), options, WAYS)
    assert results == {way.__name__: (0, 32, True, 1) for way in WAYS}


def test_keep_gives_vllms_behaviour(cpu_host):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING, [by_load_weights]
    results = cpu_host.run(update_in_each_way, *arguments, environment=KEEP)
    assert results == {"by_load_weights": (32, 32, False, 0)}


def write_during_sleep(model, options):
    """Only the workers sleep, so the engine takes requests while the weights have no memory."""
    checkpoints = Checkpoints(model)
    with support.engine(model, options) as llm, pytest.MonkeyPatch.context() as patches:
        support.ask(llm, PROMPT)
        support.ask(llm, PROMPT[:2])
        reads = count_reads(patches)
        llm.collective_rpc("sleep", args=(2,))
        llm.collective_rpc("wake_up", args=(["kv_cache"],))
        llm.llm_engine.add_request("0", {"prompt_token_ids": PROMPT}, scenarios.greedy(logprobs=0))
        reads_while_asleep = len(reads)
        llm.collective_rpc("wake_up", args=(["weights"],))
        worker = llm.llm_engine.model_executor.driver_worker
        write_in_place(worker.get_model(), checkpoints.tensors(NEW))
        outputs = *llm.wait_for_completion(use_tqdm=False), support.ask(llm, PROMPT)
        answers = [(one.num_cached_tokens, checkpoints.is_answer_of(NEW, one)) for one in outputs]
        return reads_while_asleep, answers


@pytest.mark.slow
def test_sleeping_weights_are_not_read_and_a_write_after_their_wake_counts(cpu_host):
    options = cpu_host.engine_defaults | CACHING | SLEEPING | support.WITH_OFFLOADING
    results = cpu_host.run(write_during_sleep, cpu_host.model(OLD), options)
    assert results == (0, [(0, True), (32, True)])


def update_under_load(model, options):
    checkpoints, seen = Checkpoints(model), {}
    with driving(model, options, watched=False) as driver, pytest.MonkeyPatch.context() as patches:
        patches.setattr(versions, "_REST_AFTER_READ", 0)
        reads = count_reads(patches)
        driver.start("running", PROMPT[:18], 32)
        (running,) = driver.scheduler.running
        driver.add("waiting", PROMPT, 2, logprobs=0)
        by_load_weights(driver, checkpoints, NEW)
        driver.step_until(lambda: len(driver.tokens("waiting")) == 2)
        waiting = driver.outputs["waiting"]
        seen["waiting"] = waiting.num_cached_tokens, checkpoints.is_answer_of(NEW, waiting)
        seen["after waiting"] = ask(driver, PROMPT).num_cached_tokens

        # No request needs a key now, so these calls cost no read, although steps come between them.
        reads.clear()
        for tensor in checkpoints.tensors(OLD)[:10]:
            load(driver, [tensor])
            driver.step()
        driver.finish()
        seen["reads"], seen["preemptions"] = len(reads), running.num_preemptions

        by_load_weights(driver, checkpoints, OLD)
        next_turn = ask(driver, PROMPT[:18] + driver.tokens("running"))
        seen["rolled back"] = next_turn.num_cached_tokens, checkpoints.is_answer_of(OLD, next_turn)
    return seen


@pytest.mark.hooks
def test_a_running_request_goes_on_and_not_even_a_roll_back_hits_what_it_caches(cpu_host):
    options = cpu_host.engine_defaults | CACHING | {"async_scheduling": True}
    assert cpu_host.run(update_under_load, cpu_host.model(OLD), options) == {
        "waiting": (0, True),
        "after waiting": 32,
        "reads": 0,
        "preemptions": 0,
        # Only its first block was computed by the old weights alone.
        "rolled back": (16, True),
    }


def update_while_requests_arrive(model, options):
    checkpoints = Checkpoints(model)
    with driving(model, options, watched=False) as driver, pytest.MonkeyPatch.context() as patches:
        patches.setattr(versions, "_REST_AFTER_READ", 1e9)
        reads = count_reads(patches)
        driver.start("running", PROMPT[:3], 40)
        hits = []
        for index, tensor in enumerate(tensors := checkpoints.tensors(NEW)):
            load(driver, [tensor])
            if index < 4 or tensor is tensors[-1]:
                hits.append(ask(driver, PROMPT[:18]).num_cached_tokens)
        during = len(reads)
        driver.abort("running")
        first, second = ask(driver, PROMPT), ask(driver, PROMPT)
        hits += [first.num_cached_tokens, second.num_cached_tokens]
        return during, hits, checkpoints.is_answer_of(NEW, first)


@pytest.mark.slow
def test_requests_between_an_updates_calls_share_nothing_and_cost_no_more_reads(cpu_host):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING
    assert cpu_host.run(update_while_requests_arrive, *arguments) == (1, [0] * 6 + [32], True)


def events_around_updates(model, options):
    """Return the KV events of three phases, as plain values."""
    import msgspec
    from vllm.config import KVEventsConfig

    options |= {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}
    checkpoints = Checkpoints(model)
    with driving(model, options, watched=False) as driver:
        events = []
        driver.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)

        def phase(prompt):
            events.clear()
            ask(driver, prompt)
            return [(type(one).__name__, msgspec.structs.asdict(one)) for one in events]

        first = phase(PROMPT)
        # Neither a call that only reads nor the same weights again are a change.
        driver.start("running", PROMPT[:15], 4)
        driver.llm.apply_model(type)
        by_load_weights(driver, checkpoints, OLD)
        unchanged = phase(PROMPT[::-1])
        driver.finish()
        by_load_weights(driver, checkpoints, NEW)
        return first, unchanged, phase(PROMPT)


def test_events_are_stock_until_an_update_and_then_differ_only_in_their_hashes(cpu_host):
    arguments = events_around_updates, cpu_host.model(OLD), cpu_host.engine_defaults | CACHING
    environment = {"PYTHONHASHSEED": "0"}
    *ours, updated = cpu_host.run(*arguments, environment=environment)
    *stock, _ = cpu_host.run(*arguments, environment=environment | support.STOCK)
    assert ours == stock

    ((_, before),) = ours[0]
    *removals, (kind, after) = updated
    removed = {one for _, event in removals for one in event["block_hashes"]}
    assert removed == {one for phase in ours for _, event in phase for one in event["block_hashes"]}
    assert kind == "BlockStored"
    assert [name for name in after if after[name] != before[name]] == ["block_hashes"]


def scale_the_projector(model, factor):
    for parameter in model.multi_modal_projector.parameters():
        parameter.data *= factor


def scores_around_updates(model, options):
    with scenarios.engine(model, options) as llm:
        scores = [vision.score(vision.ask(llm, 0))]
        llm.apply_model(partial(scale_the_projector, factor=-8))
        scores.append(vision.score(vision.ask(llm, 0)))

        # This request keeps the cache from being emptied.
        llm.llm_engine.add_request("0", vision.prompt_with(0), scenarios.greedy(6))
        llm.llm_engine.step()
        llm.apply_model(partial(scale_the_projector, factor=-1 / 8))
        llm.llm_engine.add_request("1", vision.prompt_with(0), scenarios.greedy(1, logprobs=0))
        return [*scores, vision.score(llm.wait_for_completion(use_tqdm=False)[1])]


@pytest.mark.hooks
def test_the_encoder_cache_does_not_serve_the_old_weights_outputs(cpu_host):
    model = vision.model_in(cpu_host)
    options = vision.options_for(cpu_host, enable_prefix_caching=False)
    old, new, old_again = cpu_host.run(scores_around_updates, model, options)
    assert abs(old - old_again) < 1e-5 < 1e-3 < abs(old - new)
    kept = cpu_host.run(scores_around_updates, model, options, environment=KEEP)
    assert kept == pytest.approx([old] * 3, abs=1e-5)


def scores_with_an_encoder_store(model, options, factors):
    with scenarios.engine(model, options) as llm:
        scores = []
        for factor in factors:
            llm.apply_model(partial(scale_the_projector, factor=factor))
            scores.append(vision.score(vision.ask(llm, 0)))
        return scores


def test_nor_does_the_store_of_an_encoder_cache_connector(cpu_host, tmp_path):
    model = vision.model_in(cpu_host)
    options = vision.options_for(cpu_host, ec_transfer_config=vision.encoder_store(tmp_path))
    old, new, old_again = cpu_host.run(
        scores_with_an_encoder_store, model, options, (1, -8, -1 / 8)
    )
    assert abs(old - old_again) < 1e-5 < 1e-3 < abs(old - new)
    assert len(list(tmp_path.iterdir())) == 2


def change_the_second_rank(worker, factor):
    if worker.rank == 1:
        worker.get_model().model.layers[0].self_attn.qkv_proj.weight.data *= factor


def hits_with_two_workers(model, options):
    with scenarios.engine(model, options) as llm:
        hits = []
        for factor in (1, 1, 2, 1, 0.5):
            llm.collective_rpc(change_the_second_rank, args=(factor,))
            hits.append(support.ask(llm, PROMPT[:18]).num_cached_tokens)
        return hits


@pytest.mark.slow
def test_a_change_in_one_worker_of_two_counts(cpu_host):
    options = cpu_host.engine_defaults | CACHING | {"tensor_parallel_size": 2}
    environment = FORKED | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    hits = cpu_host.run(
        hits_with_two_workers, cpu_host.model(OLD), options, environment=environment
    )
    assert hits == [0, 16, 0, 16, 16]


def load_later(worker, folder, trigger):
    """A thread stands for a trainer that shares the worker's process, but not the engine's."""

    def load_when_told():
        while not trigger.exists():
            time.sleep(0.01)
        with torch.inference_mode():
            worker.get_model().load_weights(load_file(f"{folder}/model.safetensors").items())
        trigger.with_name(f"loaded {worker.rank}").touch()

    threading.Thread(target=load_when_told, daemon=True).start()


def answers_around_a_load_in_other_processes(model, options, folder):
    checkpoints, trigger = Checkpoints(model), folder / "load"
    with scenarios.engine(model, options) as llm:
        llm.collective_rpc(load_later, args=(checkpoints.folder(NEW), trigger))
        support.ask(llm, PROMPT[:18])
        trigger.touch()
        deadline = time.monotonic() + 60
        while len(list(folder.glob("loaded *"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        outputs = [support.ask(llm, PROMPT[:18]) for _ in range(2)]
        return [(one.num_cached_tokens, checkpoints.is_answer_of(NEW, one)) for one in outputs]


@pytest.mark.slow
def test_a_load_in_the_workers_own_processes_counts_with_no_call_of_the_engine(cpu_host, tmp_path):
    options = cpu_host.engine_defaults | CACHING | {"tensor_parallel_size": 2}
    environment = FORKED | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    arguments = answers_around_a_load_in_other_processes, cpu_host.model(OLD), options, tmp_path
    assert cpu_host.run(*arguments, environment=environment) == [(0, True), (16, True)]
