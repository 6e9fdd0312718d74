"""Real LMCache beside kvscrub, in its own process and in the engine's.

On the CPU its copies end at once, so these tests show no race. They show that a stored prompt
comes back intact, and that kvscrub knows the real classes and their metadata.
"""

import os
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import kvscrub
from kvscrub.integration.connectors import Stores
from kvscrub.plugin.compat import connector_table
from kvscrub.plugin.compat.connectors import transfers_of
from kvscrub.plugin.compat.worker import worker_connector
from kvscrub.plugin.worker import reads
from tests.conftest import SMALL_ENGINE
from tests.engines import nans, scenarios
from tests.engines.cold import like
from tests.engines.driver import driving
from tests.engines.host import Host, HostError, process_group
from tests.engines.nan_engine import Engine, expect
from tests.engines.nans import RECOVER
from tests.engines.offloading import connector_config
from tests.engines.renames import rename
from tests.plugin.checksums.test_loads import BY_DEFAULT
from tests.plugin.connectors.test_nixl import answers_with_no_connector
from tests.plugin.nan.test_default import assert_off

PACKAGES = Path(sys.prefix, "lmcache")
"""Where `./run` unpacks it."""
CHUNK = 16
PROMPT = scenarios.random_prompt(1, 2 * CHUNK + 4)
SERVER_SECONDS = 180

pytestmark = pytest.mark.skipif(not PACKAGES.is_dir(), reason="LMCache is tested with vLLM 0.26")


@pytest.fixture(scope="module")
def environment(cpu_environment):
    return cpu_environment | {
        "PYTHONPATH": os.pathsep.join([cpu_environment["PYTHONPATH"], str(PACKAGES)]),
        "KVSCRUB_MODE": "free",
        "LMCACHE_TRACK_USAGE": "false",
        "LMCACHE_CHUNK_SIZE": str(CHUNK),
        "LMCACHE_MAX_LOCAL_CPU_SIZE": "0.01",
    }


@pytest.fixture(scope="module")
def host(environment, tmp_path_factory):
    """A host of its own, because LMCache starts threads that it does not end."""
    with Host.running(environment, tmp_path_factory.mktemp("lmcache"), SMALL_ENGINE) as host:
        yield host


@contextmanager
def running_server(environment, folder, *more_flags):
    """Yields its `pid`, the `url` of its HTTP API, and the `settings` for its connector."""
    with (
        socket.create_server(("127.0.0.1", 0)) as free,
        socket.create_server(("127.0.0.1", 0)) as also_free,
    ):
        port, http_port = free.getsockname()[1], also_free.getsockname()[1]
    # With metrics on, it would listen for Prometheus too.
    flags = (
        f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http_port} "
        f"--chunk-size {CHUNK} --l1-size-gb 0.05 --no-l1-use-lazy "
        "--eviction-policy LRU --disable-observability --disable-metrics "
        "--supported-transfer-mode engine_driven"
    )
    module, log = "lmcache.v1.multiprocess.http_server", folder / "log"
    command = [sys.executable, "-m", module, *flags.split(), *more_flags]
    with (
        log.open("wb") as output,
        process_group(command, env=environment, stdout=output, stderr=output) as server,
    ):
        deadline = time.monotonic() + SERVER_SECONDS
        while "Uvicorn running on" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        address = {"host": "tcp://127.0.0.1", "port": port, "mq_timeout": 20}
        settings = {f"lmcache.mp.{name}": value for name, value in address.items()}
        yield SimpleNamespace(
            pid=server.pid, url=f"http://127.0.0.1:{http_port}", settings=settings
        )
        # So that it removes its shared memory.
        server.terminate()
        server.wait(SERVER_SECONDS)


@pytest.fixture(scope="module")
def server_connector(environment, tmp_path_factory):
    with running_server(environment, tmp_path_factory.mktemp("server")) as server:
        yield connector_config("LMCacheMPConnector", **server.settings)


class HostCopier:
    """Stands in for the in-process connector's CUDA copy. A chunk is one block."""

    def batched_from_gpu(self, chunks, starts, ends, **arguments):
        for stored, block in self._pairs(chunks, starts, **arguments):
            stored.copy_(block.reshape(stored.shape))

    def batched_to_gpu(self, chunks, starts, ends, **arguments):
        for stored, block in self._pairs(chunks, starts, **arguments):
            block.copy_(stored.reshape(block.shape))

    def _pairs(self, chunks, starts, kvcaches, slot_mapping, **_):
        for chunk, start in zip(chunks, starts, strict=True):
            for layer, cache in enumerate(kvcaches):
                yield chunk.tensor[:, layer], cache[slot_mapping[start] // CHUNK]


def store_load_and_reset(model, options):
    """Returns the three answers with their hits, the reset's report, and the status."""
    from lmcache.v1 import gpu_connector

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(gpu_connector, "CreateGPUConnector", lambda *_, **__: HostCopier())
        with driving(model, options, watched=False) as driver:
            answers = []
            for name in ("stores", "loads"):
                driver.checker.poison()
                driver.start(name, PROMPT, scenarios.ANSWER_TOKENS)
                assert not driver.poisoned
                driver.finish()
                driver.step_until(lambda: not driver.held)
                answers.append((driver.tokens(name), driver.outputs[name].num_cached_tokens))
            report = kvscrub.reset(driver.llm)
            return [*answers, driver.ask(PROMPT)], report["connectors_not_reset"], driver.status


def options_with(connector):
    return SMALL_ENGINE | {"kv_transfer_config": connector, "enable_prefix_caching": False}


def check_protected(status, connector):
    assert (status["protected"], status["details"]["connector"]) == (True, connector)
    assert status["cleared_by_cause"]["free"]["blocks"]


def test_the_in_process_connector_is_protected_and_a_reset_empties_it(host):
    options = options_with(connector_config("LMCacheConnectorV1"))
    answers, not_reset, status = host.run(store_load_and_reset, host.model("dense"), options)
    (right,) = host.transformers_answers("dense", [PROMPT])
    assert answers == [(right, 0), (right, 32), (right, 0)]
    assert not_reset == []
    check_protected(status, "LMCacheConnectorV1")


def reset_with_a_disk(model, options, folder):
    from lmcache.v1 import gpu_connector

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(gpu_connector, "CreateGPUConnector", lambda *_, **__: HostCopier())
        with driving(model, options, watched=False) as driver:
            driver.ask(PROMPT)
            storage = worker_connector()._lmcache_engine.lmcache_engine.storage_manager
            in_memory, on_disk = storage.storage_backends.values()
            chunks = list(in_memory.hot_cache.values())
            driver.step_until(lambda: time.sleep(0.05) or not on_disk.disk_worker.put_tasks)
            pages = [chunk.raw_data for chunk in chunks]
            assert [bool(page.any()) for page in pages] == [True] * len(os.listdir(folder)) != []

            chunks[0].pin()
            assert kvscrub.reset(driver.llm)["connectors_not_reset"] == ["LMCacheConnectorV1"]
            assert [bool(page.any()) for page in pages[:2]] == [True, False]
            chunks[0].unpin()
            assert kvscrub.reset(driver.llm)["connectors_not_reset"] == []
            assert (any(page.any() for page in pages), os.listdir(folder)) == (False, [])


@pytest.mark.long
def test_a_reset_zeroes_its_memory_deletes_its_files_and_admits_to_a_pinned_chunk(
    environment, tmp_path
):
    (disk := tmp_path / "disk").mkdir()
    settings = {"LMCACHE_LOCAL_DISK": f"file://{disk}", "LMCACHE_MAX_LOCAL_DISK_SIZE": "0.01"}
    # LMCache reads its settings once in a process.
    with Host.running(environment | settings, tmp_path, SMALL_ENGINE) as host:
        options = options_with(connector_config("LMCacheConnectorV1"))
        host.run(reset_with_a_disk, host.model("dense"), options, disk)


def expire_with_a_disk(model, options, folder):
    from lmcache.v1 import gpu_connector

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(gpu_connector, "CreateGPUConnector", lambda *_, **__: HostCopier())
        with driving(model, options, watched=False) as driver:
            driver.ask(PROMPT)
            storage = worker_connector()._lmcache_engine.lmcache_engine.storage_manager
            in_memory, _ = storage.storage_backends.values()
            in_use, *others = chunks = list(in_memory.hot_cache.values())
            in_use.pin()
            pages = [chunk.raw_data for chunk in chunks]
            wait_until(lambda: len(os.listdir(folder)) == len(chunks))
            assert others
            assert all(page.any() for page in pages)

            wait_until(lambda: len(in_memory.hot_cache) == 1 and not os.listdir(folder))
            assert [bool(page.any()) for page in pages] == [True, *[False] * len(others)]
            in_use.unpin()
            wait_until(lambda: not in_memory.hot_cache)
            assert not pages[0].any()
            return driver.ask(PROMPT)


@pytest.mark.long
def test_retention_zeroes_its_memory_and_deletes_its_files_but_waits_for_a_chunk_in_use(
    environment, tmp_path
):
    (disk := tmp_path / "disk").mkdir()
    settings = {"LMCACHE_LOCAL_DISK": f"file://{disk}", "LMCACHE_MAX_LOCAL_DISK_SIZE": "0.01"}
    settings["KVSCRUB_RETENTION"] = "8s"
    with Host.running(environment | settings, tmp_path, SMALL_ENGINE) as host:
        options = options_with(connector_config("LMCacheConnectorV1"))
        answer = host.run(expire_with_a_disk, host.model("dense"), options, disk)
        assert answer == (*host.transformers_answers("dense", [PROMPT]), 0)


def test_the_servers_connector_is_protected_and_its_reset_is_not_trusted(host, server_connector):
    options = options_with(server_connector)
    answers, not_reset, status = host.run(store_load_and_reset, host.model("dense"), options)
    (right,) = host.transformers_answers("dense", [PROMPT])
    assert answers == [(right, 0), (right, 32), (right, 0)]
    assert not_reset == ["LMCacheMPConnector"], "it would confirm with a second tier too"
    check_protected(status, "LMCacheMPConnector")


def stores_of_a_subclass():
    from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector

    class Subclass(LMCacheMPConnector):
        def handle_preemptions(self, kv_connector_metadata):
            pass

    return transfers_of(object.__new__(Subclass), "cuda", vouched=[]).stores


def test_a_subclass_of_the_servers_connector_is_not_trusted_to_flush(host):
    assert host.run(stores_of_a_subclass) is Stores.NEVER_FLUSHED


def flushes_around_a_window(model, options):
    """For each step, whether it flushes and whether it clears a block that the window released.

    No worker runs these steps: on the CPU, LMCache cannot copy for several cache groups.
    """
    from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector
    from vllm.v1.outputs import ModelRunnerOutput

    with (
        mock.patch.object(LMCacheMPConnector, "register_kv_caches"),
        driving(model, options, watched=False) as driver,
    ):
        driver.add("long", PROMPT, 12)
        scheduler, steps = driver.scheduler, []
        (name,) = scheduler.requests
        while scheduler.has_unfinished_requests():
            step = scheduler.schedule()
            freed = getattr(step.new_block_ids_to_zero, "freed", None)
            steps.append((step.kv_connector_metadata.need_flush_before_forward, bool(freed)))
            tokens = [[7]] if step.total_num_scheduled_tokens else []
            names = [name] * len(tokens)
            scheduler.update_from_output(step, ModelRunnerOutput(names, {name: 0}, tokens))
        return steps


def test_a_step_that_clears_what_a_window_released_flushes_the_stores(host, server_connector):
    arguments = host.model("sliding_window"), options_with(server_connector)
    steps = host.run(flushes_around_a_window, *arguments)
    assert steps.count((True, True)) == 1
    assert (True, False) not in steps


def start_as_an_older_release(model, options):
    with (
        mock.patch.object(connector_table, "leading_numbers", return_value=(0, 5, 5)),
        scenarios.engine(model, options) as llm,
    ):
        return kvscrub.status(llm)


def test_nan_recovery_refuses_an_older_servers_connector(host, server_connector):
    arguments = host.model("dense"), options_with(server_connector)
    with pytest.raises(HostError, match="LMCacheMPConnector cannot be kept from loading"):
        host.run(start_as_an_older_release, *arguments, environment=RECOVER)
    (status,) = host.run(start_as_an_older_release, *arguments)
    assert_off(status, "LMCacheMPConnector cannot be kept from loading")


def ask(engine, prompt):
    names = engine.ask(prompt)
    engine.driver.step_until(lambda: not engine.driver.held)
    return names


def store_with_a_nan(engine, prompt):
    """The second block is damaged after the last layer has read it, and before it is stored."""
    driver = engine.driver
    name = engine.add(prompt, tokens=1)

    def damage(module, inputs, output):
        nans.damage_in(driver, engine.attention, driver.blocks_of(name, engine.attention)[1:2])

    with driver.worker.model_runner.model.model.norm.register_forward_hook(damage):
        engine.finish()
    driver.step_until(lambda: not driver.held)


def load_a_nan(model, options, bad, sound):
    from lmcache.v1 import gpu_connector

    with (
        mock.patch.object(gpu_connector, "CreateGPUConnector", return_value=HostCopier()),
        driving(model, options, watched=False) as driver,
    ):
        engine = Engine(driver)
        # So that the NaN is first seen in a load, as if the store had damaged it.
        with mock.patch.object(reads, "_present_reader", return_value=None), engine.expecting():
            store_with_a_nan(engine, bad)
        ask(engine, sound)
        with engine.expecting(recovered=1):
            names = ask(engine, bad)
        with engine.expecting():
            names += ask(engine, bad) + ask(engine, sound)
        expect(list(map(engine.cached_tokens, names[1:])), [0, 2 * CHUNK], "the loaded tokens")
        expect(kvscrub.audit(driver.llm)["non_finite"], [], "the audit")
        return [driver.answer(name) for name in names]


@pytest.mark.parametrize("is_in_process", [True, False])
def test_a_stored_nan_is_loaded_once_and_recomputed(host, server_connector, is_in_process):
    prompts = [scenarios.random_prompt(seed, len(PROMPT)) for seed in (2, 3)]
    connector = connector_config("LMCacheConnectorV1") if is_in_process else server_connector
    arguments = host.model("dense"), options_with(connector), *prompts
    answers = host.run(load_a_nan, *arguments, environment=nans.BY_DEFAULT)
    assert "which the KV connector loaded. Outcome: recovered." in host.last_log
    bad, sound = host.run(answers_with_no_connector, host.model("dense"), SMALL_ENGINE, prompts)
    for answer, (tokens, log_probabilities) in zip(answers, [bad, bad, sound], strict=True):
        assert answer == (tokens, pytest.approx(log_probabilities, abs=1e-4))


def load_another_prompts_chunks(model, options, prompts):
    from lmcache.v1 import gpu_connector

    copy, loaded = HostCopier.batched_to_gpu, []

    def load_the_first_loads_chunks(copier, chunks, *args, **kwargs):
        loaded.append(chunks)
        copy(copier, loaded[0], *args, **kwargs)

    with (
        mock.patch.object(HostCopier, "batched_to_gpu", load_the_first_loads_chunks),
        mock.patch.object(gpu_connector, "CreateGPUConnector", return_value=HostCopier()),
        driving(model, options, watched=False) as driver,
    ):
        engine = Engine(driver)
        names = [name for prompt in [*prompts * 2, prompts[1]] for name in ask(engine, prompt)]
        return [driver.answer(name) for name in names], len(loaded), driver.status


def test_another_prompts_chunks_are_recomputed_and_then_refused(host):
    prompts = [scenarios.random_prompt(seed, len(PROMPT)) for seed in (4, 5)]
    arguments = host.model("dense"), options_with(connector_config("LMCacheConnectorV1")), prompts
    answers, num_loads, status = host.run(
        load_another_prompts_chunks, *arguments, environment=BY_DEFAULT
    )
    assert "the KV connector LMCacheConnectorV1" in host.last_log
    assert "mix-up" in host.last_log
    assert answers[2:] == like([answers[0], answers[1], answers[1]], host)
    counts = status["verified_blocks"]["load"], status["corrupt_blocks"]["load"]
    assert (num_loads, counts, status["unverified_loads"]) == (2, (4, 2), 0)
    assert "LMCacheConnectorV1's loads are compared with" in status["details"]["checksums"]


def rate_with_settings(settings):
    from lmcache.v1.config import LMCacheEngineConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.lmcache_connector import LMCacheConnectorV1

    # Its constructor would connect to the remote store.
    connector = object.__new__(LMCacheConnectorV1)
    config = LMCacheEngineConfig.from_defaults(**settings)
    connector._lmcache_engine = SimpleNamespace(config=config)
    row = transfers_of(connector, "cuda", vouched=[])
    return row.returns_exact_bytes, row.changes_bytes


@pytest.mark.parametrize(
    ("settings", "is_exact", "changes_bytes"),
    [
        ({"remote_serde": "cachegen"}, True, False),
        ({"remote_url": "fs://store"}, False, False),
        ({"extra_config": {"enable_nixl_storage": True}}, False, False),
        ({"remote_url": "fs://store", "remote_serde": "cachegen"}, False, True),
        ({"enable_blending": True}, False, True),
    ],
)
def test_its_settings_decide_how_its_loads_are_checked(host, settings, is_exact, changes_bytes):
    assert host.run(rate_with_settings, settings) == (is_exact, changes_bytes)


def transfers_after_a_rename():
    from lmcache.integration.vllm import lmcache_mp_connector as module

    metadata = module.LMCacheMPConnectorMetadata
    with pytest.MonkeyPatch.context() as patches:
        rename(patches, f"{metadata.__module__}:{metadata.__name__}", "need_flush_before_forward")
        return transfers_of(object.__new__(module.LMCacheMPConnector), "cuda", vouched=[])


def test_the_servers_connector_is_unknown_if_its_flush_has_another_name(host):
    transfers = host.run(transfers_after_a_rename)
    assert transfers.stores is Stores.NEVER_FLUSHED
    assert transfers.missing_name == "LMCacheMPConnectorMetadata.need_flush_before_forward"
