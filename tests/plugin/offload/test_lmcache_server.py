"""Forget, retention and reset, with a real LMCache server that has files as its second tier."""

import asyncio
import json
import os
import socket
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import kvscrub
from kvscrub.plugin.compat import lmcache_server
from kvscrub.plugin.engine.offload import lmcache, tiers
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.offloading import connector_config, multi
from tests.engines.processes import SPAWNED, frozen
from tests.engines.weights import KEEP, step_until
from tests.plugin.connectors.test_lmcache import (
    CHUNK,
    environment,
    host,
    options_with,
    pytestmark,
    running_server,
)

__all__ = ["environment", "host", "pytestmark"]

URLS = "kvscrub.lmcache_http_urls"
STORED = 2 * CHUNK
OF_SERVER = "the server of the KV connector LMCacheMPConnector"
NEVER_SHOWN_GONE = [
    f"the objects in {OF_SERVER} that this engine has no record of",
    f"the freed bytes in the memory of {OF_SERVER}, which can no longer be loaded",
    f"the fs_native tier of {OF_SERVER}, which does not confirm a deletion",
]


@contextmanager
def server_with_files(environment, folder, *flags):
    (files := folder / "files").mkdir()
    tier = json.dumps({"type": "fs_native", "base_path": str(files)})
    with running_server(environment, folder, "--l2-adapter", tier, *flags) as server:
        yield SimpleNamespace(**vars(server), files=str(files))


@pytest.fixture(scope="module")
def server(environment, tmp_path_factory):
    with server_with_files(environment, tmp_path_factory.mktemp("server")) as server:
        yield server


def connector_of(server, **extra):
    return connector_config("LMCacheMPConnector", **server.settings | {URLS: server.url} | extra)


def prompt(seed):
    return scenarios.random_prompt(seed, STORED + 4)


def files_of(server, salt):
    """LMCache puts the salt into a file's name."""
    return list(Path(server.files).glob(f"*@{salt}.data"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hits(driver, tokens, salt):
    """Return how many tokens were loaded, once the rest have been stored."""
    name = f"asked {len(driver.outputs)}"
    driver.add(name, tokens, 1, salt=salt)
    step_until(driver, lambda: name in driver.outputs and not driver.scheduler.requests)
    return driver.outputs[name].num_cached_tokens


def store(driver, server, tokens, salt):
    assert hits(driver, tokens, salt) == 0
    wait_until(lambda: len(files_of(server, salt)) == 2)


def forget_and_reset(model, options, server, name):
    gone, kept, tokens = f"gone-{name}", f"kept-{name}", prompt(1)
    with driving(model, options, watched=False) as driver:
        store(driver, server, tokens, gone)
        store(driver, server, tokens, kept)

        receipt = kvscrub.forget(driver.llm, gone)
        assert [len(files_of(server, salt)) for salt in (gone, kept)] == [0, 2]
        assert (receipt["offloaded_blocks"], receipt["not_reached"]) == (2, NEVER_SHOWN_GONE)
        assert [hits(driver, tokens, salt) for salt in (gone, kept)] == [0, STORED]

        wait_until(lambda: len(files_of(server, gone)) == 2)
        assert kvscrub.reset(driver.llm)["connectors_not_reset"] == ["LMCacheMPConnector"]
        assert files_of(server, gone) + files_of(server, kept) == []
        assert [hits(driver, tokens, salt) for salt in (gone, kept)] == [0, 0]


def test_a_forget_deletes_one_tenants_objects_and_a_reset_everybodys(host, server):
    options = options_with(connector_of(server))
    host.run(forget_and_reset, host.model("dense"), options, server, "alone")
    assert "gone-alone" not in host.last_log


@pytest.mark.long
def test_it_is_reached_inside_a_multi_connector(host, server):
    options = options_with(multi(connector_of(server, **{URLS: [f"{server.url}/"]})))
    host.run(forget_and_reset, host.model("dense"), options, server, "member")


def forget_with_no_address(model, options):
    with driving(model, options, watched=False) as driver:
        hits(driver, prompt(2), "no-address")
        receipt = kvscrub.forget(driver.llm, "no-address")
        return receipt["not_reached"], hits(driver, prompt(2), "no-address")


def test_with_no_address_the_receipt_and_the_log_say_how_to_set_one(host, server):
    options = options_with(connector_config("LMCacheMPConnector", **server.settings))
    arguments = forget_with_no_address, host.model("dense"), options
    (place,), loaded = host.run(*arguments, environment={"KVSCRUB_RETENTION": "1h"})
    assert place.startswith("the store of the KV connector LMCacheMPConnector")
    assert (URLS in place, URLS in host.last_log, loaded) == (True, True, STORED)


def start(model, options):
    with scenarios.engine(model, options):
        pass


@pytest.mark.long
@pytest.mark.parametrize("value", ["127.0.0.1:1", "http://me:secret@127.0.0.1:1", 8080, [], ""])
def test_a_value_that_is_no_address_stops_start_up(host, server, value):
    options = options_with(connector_of(server, **{URLS: value}))
    with pytest.raises(HostError, match=f"{URLS} must be"):
        host.run(start, host.model("dense"), options)


@pytest.mark.long
def test_an_address_that_does_not_answer_stops_start_up(host, server):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        options = options_with(connector_of(server, **{URLS: url}))
        with pytest.raises(HostError, match=f"{URLS} cannot be used: {url} .*refused"):
            host.run(start, host.model("dense"), options)


@pytest.mark.long
@pytest.mark.parametrize(
    ("hashing", "error"),
    [("blake3", "uses another server"), ("builtin", "--hash-algorithm blake3")],
)
def test_another_server_or_hash_stops_start_up(host, server, environment, tmp_path, hashing, error):
    with running_server(environment, tmp_path, "--hash-algorithm", hashing) as other:
        options = options_with(connector_of(server, **{URLS: other.url}))
        with pytest.raises(HostError, match=error):
            host.run(start, host.model("dense"), options)


def forget_while_locked(model, options, server):
    with driving(model, options, watched=False) as driver:
        store(driver, server, prompt(3), "locked")
        # A lookup locks what it finds, as another engine's would.
        adapter = driver.scheduler.connector.scheduler_adapter
        with mock.patch.object(adapter, "_create_key", wraps=adapter._create_key) as create_key:
            hits(driver, prompt(3), "locked")
        tokens = create_key.call_args_list[0].args[0]
        adapter.maybe_submit_lookup_request("reader", tokens, "locked")
        wait_until(lambda: adapter.check_lookup_result("reader") == STORED)

        with mock.patch.object(tiers, "SECONDS_FOR_LOCKS", 0.2):
            first = kvscrub.forget(driver.llm, "locked")["not_reached"]
        adapter.free_lookup_locks(tokens, 0, STORED, "reader", "locked")
        second = kvscrub.forget(driver.llm, "locked")["not_reached"]
        return first, second, hits(driver, prompt(3), "locked")


def test_locked_objects_are_named_and_the_next_forget_deletes_them(host, server):
    arguments = host.model("dense"), options_with(connector_of(server)), server
    first, second, loaded = host.run(forget_while_locked, *arguments)
    assert first[0].startswith(f"up to 2 chunks in {OF_SERVER}")
    assert (first[1:], second, loaded) == (NEVER_SHOWN_GONE, NEVER_SHOWN_GONE, 0)


def forget_while_stopped(model, options, server):
    with driving(model, options, watched=False) as driver:
        store(driver, server, prompt(4), "unanswered")
        with frozen(server.pid), mock.patch.object(lmcache_server, "SECONDS_FOR_ANSWER", 0.2):
            first = kvscrub.forget(driver.llm, "unanswered")["not_reached"]
        second = kvscrub.forget(driver.llm, "unanswered")["not_reached"]
        return first, second, hits(driver, prompt(4), "unanswered")


@pytest.mark.long
def test_a_server_that_does_not_answer_is_named_and_the_next_forget_reaches_it(host, server):
    arguments = host.model("dense"), options_with(connector_of(server)), server
    first, second, loaded = host.run(forget_while_stopped, *arguments)
    assert first[0].startswith(f"up to 2 chunks in {OF_SERVER}")
    assert (second, loaded) == (NEVER_SHOWN_GONE, 0)
    assert f"{server.url} did not answer" in host.last_log
    assert "unanswered" not in host.last_log


def expire(model, options, server):
    with driving(model, options, watched=False) as driver:
        store(driver, server, prompt(5), "expires")
        # No step ends this request, so its stores could still be running.
        driver.add("running", prompt(5), 8, salt="running")
        step_until(driver, lambda: driver.tokens("running"))
        wait_until(lambda: len(files_of(server, "running")) == 2)
        assert hits_beside_others(driver, prompt(6), "later") == 0
        wait_until(lambda: len(files_of(server, "later")) == 2)

        wait_until(lambda: not files_of(server, "later"))
        assert [len(files_of(server, salt)) for salt in ("expires", "running")] == [0, 2]
        step_until(driver, lambda: not driver.scheduler.requests)
        wait_until(lambda: not files_of(server, "running"))
        return hits(driver, prompt(5), "expires")


def hits_beside_others(driver, tokens, salt):
    driver.add(salt, tokens, 1, salt=salt)
    step_until(driver, lambda: salt in driver.outputs and len(driver.scheduler.requests) == 1)
    return driver.outputs[salt].num_cached_tokens


@pytest.mark.long
def test_retention_deletes_objects_but_not_those_of_an_unfinished_request(host, server):
    arguments = host.model("dense"), options_with(connector_of(server)), server
    assert host.run(expire, *arguments, environment={"KVSCRUB_RETENTION": "8s"}) == 0


def overflow(model, options, server):
    with (
        mock.patch.object(lmcache, "MOST_CHUNKS", 3),
        mock.patch.object(lmcache, "_CHUNKS_AT_OVERFLOW", 2),
        driving(model, options, watched=False) as driver,
    ):
        store(driver, server, prompt(7), "oldest")
        store(driver, server, prompt(7), "newest")
        wait_until(lambda: not files_of(server, "oldest"))
        return hits(driver, prompt(7), "newest")


@pytest.mark.long
def test_the_chunks_that_a_full_record_drops_are_deleted(host, server):
    arguments = host.model("dense"), options_with(connector_of(server)), server
    assert host.run(overflow, *arguments) == STORED


def calls_while_a_full_record_gets_no_answer(model, options, server):
    with (
        mock.patch.object(lmcache, "MOST_CHUNKS", 1),
        mock.patch.object(lmcache, "_CHUNKS_AT_OVERFLOW", 1),
        driving(model, options, watched=False) as driver,
        mock.patch.object(
            lmcache_server, "_call", side_effect=lmcache_server.ServerError("it hangs")
        ) as call,
    ):
        for salt in ("first", "second", "third"):
            store(driver, server, prompt(8), f"overflowing {salt}")
        return call.call_count


@pytest.mark.long
def test_a_full_record_stops_waiting_for_a_server_that_does_not_answer(host, server):
    arguments = host.model("dense"), options_with(connector_of(server)), server
    assert host.run(calls_while_a_full_record_gets_no_answer, *arguments) == 1


def forget_in_a_server(model, options, server):
    """Another engine's lookup holds the forget up, until another tenant has had its answer."""
    import zmq
    from lmcache.integration.vllm import vllm_multi_process_adapter as adapters

    async def ask(llm, salt):
        request, name = scenarios.salted(prompt(8), salt), str(time.monotonic())
        outputs = [one async for one in llm.generate(request, scenarios.greedy(1), name)]
        return outputs[-1].num_cached_tokens

    async def run(llm):
        for salt in ("busy-gone", "busy-kept"):
            await ask(llm, salt)
        wait_until(lambda: len(files_of(server, "busy-gone") + files_of(server, "busy-kept")) == 8)
        address = f"tcp://127.0.0.1:{server.settings['lmcache.mp.port']}"
        ranks = adapters.ParallelStrategy(False, 2, 0, 2, 1, 1)
        reader = adapters.LMCacheMPSchedulerAdapter([address], zmq.Context(), model, CHUNK, ranks)
        reader.maybe_submit_lookup_request("reader", prompt(8), "busy-gone")
        wait_until(lambda: reader.check_lookup_result("reader") == STORED)

        forget = asyncio.create_task(kvscrub.forget_async(llm, "busy-gone"))
        await asyncio.to_thread(wait_until, lambda: not files_of(server, "busy-gone"))
        assert (await ask(llm, "busy-kept"), forget.done()) == (STORED, False)
        reader.free_lookup_locks(prompt(8), 0, STORED, "reader", "busy-gone")
        receipt = await forget
        reader.shutdown()
        return receipt["offloaded_blocks"], receipt["not_reached"], await ask(llm, "busy-gone")

    async def start_and_run():
        with scenarios.async_engine(model, options) as llm:
            return await run(llm)

    return asyncio.run(start_and_run())


@pytest.mark.long
def test_other_tenants_go_on_while_a_forget_waits_and_both_ranks_objects_go(host, server):
    options = options_with(connector_of(server)) | {"tensor_parallel_size": 2}
    arguments = forget_in_a_server, host.model("dense"), options, server
    # With `keep`, the test's lookup has the same tokens as the engine's.
    assert host.run(*arguments, environment=SPAWNED | KEEP) == (4, NEVER_SHOWN_GONE, 0)


def forget_with_groups(model, options, server):
    """LMCache is given a copy of the cache, because on the CPU it reshapes those tensors."""
    from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector

    register = LMCacheMPConnector.register_kv_caches

    def register_copy(connector, caches):
        register(connector, {name: cache.clone() for name, cache in caches.items()})

    with (
        mock.patch.object(LMCacheMPConnector, "register_kv_caches", register_copy),
        driving(model, options, watched=False) as driver,
    ):
        hits(driver, prompt(9), "groups")
        # The group is the third field of a file's name.
        wait_until(lambda: len({one.name.split("@")[2] for one in files_of(server, "groups")}) == 2)
        kvscrub.forget(driver.llm, "groups")
    # LMCache would leave these behind.
    for segment in Path("/dev/shm").glob(f"lmcache_kv_{os.getpid()}_*"):
        segment.unlink(missing_ok=True)
    return files_of(server, "groups")


@pytest.mark.long
def test_each_group_of_layers_is_deleted(host, environment, tmp_path):
    flags = "--supported-transfer-mode", "lmcache_driven", "--separate-object-groups"
    with server_with_files(environment, tmp_path, *flags) as server:
        connector = connector_of(server, **{"lmcache.mp.mp_transfer_mode": "lmcache_driven"})
        arguments = host.model("sliding_window"), options_with(connector), server
        assert host.run(forget_with_groups, *arguments) == []
