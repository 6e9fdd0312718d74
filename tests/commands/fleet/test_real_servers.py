"""The four commands on two real vLLM servers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests import public_keys
from tests.engines import scenarios
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE
from tests.engines.server import serving

pytestmark = pytest.mark.skipif(RELEASE < (0, 26), reason="this release has no endpoint plugins")

KEYS = {"VLLM_API_KEY": "key-of-clients", "KVSCRUB_ADMIN_KEY": "Clé d'admin"}
SALT, OTHER_SALT = "salt-of-acme", "salt-of-another"
PROMPT = scenarios.random_prompt(1, 17)


@pytest.fixture
def servers(cpu_host, cpu_environment, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    common = {
        "VLLM_PLUGINS": "kvscrub,kvscrub_routes,kvscrub_interpreter",
        "VLLM_SERVER_DEV_MODE": "1",
    }
    options = cpu_host.engine_defaults | {"enable_prompt_tokens_details": True}
    with ExitStack() as stack:
        servers = []
        for mode in ("allocate", "free"):
            (tmp_path / mode).mkdir()
            environment = cpu_environment | FORKED | KEYS | common | {"KVSCRUB_MODE": mode}
            server = serving(cpu_host.model("dense"), options, environment, tmp_path / mode)
            servers.append(stack.enter_context(server))
        yield servers


def has_hit(server, salt):
    body = {"prompt": PROMPT, "max_tokens": 1, "cache_salt": salt}
    details = server.json("POST", "/v1/completions", body)["usage"]["prompt_tokens_details"]
    return bool(details and details["cached_tokens"])


def held_blocks(server):
    return server.json("GET", "/v1/kvscrub/audit")["held_blocks"]


@pytest.mark.long
def test_a_tenant_is_erased_on_every_replica(servers, kvscrub, closed_address, monkeypatch):
    """One test, because a server is slow to start."""
    first, second = servers
    urls = [first.url.replace("127.0.0.1", "localhost"), second.url, first.url]

    def answers(command, key, *flags):
        status, output, errors = kvscrub(command, *urls, "--json", *flags)
        assert status == 0, errors
        return [entry[key] for entry in json.loads(output)["servers"]]

    def cached_for_tenant():
        return [audit["cached_blocks"] for audit in answers("audit", "audit", "--salt-file", "-")]

    from_routes = [workers[0]["settings"] for workers in answers("status", "workers")]
    assert [settings["mode"] for settings in from_routes] == ["allocate", "free"]
    assert "settings that differ: mode=free" in kvscrub("status", *urls)[1]
    with monkeypatch.context() as without_key:
        without_key.delenv("VLLM_API_KEY")
        assert answers("status", "source") == ["metrics"] * 2
        assert [workers[0]["settings"] for workers in answers("status", "workers")] == from_routes

    assert not any(has_hit(server, salt) for server in servers for salt in (SALT, OTHER_SALT))
    assert cached_for_tenant() == [1, 1]
    for receipt in answers("forget", "receipt", "--reason", "ticket 7"):
        public_keys.assert_has_keys(receipt, public_keys.RECEIPT)
        assert (receipt["blocks"] > 0, receipt["reason"]) == (True, "ticket 7")
    assert cached_for_tenant() == [0, 0]
    assert [(has_hit(each, SALT), has_hit(each, OTHER_SALT)) for each in servers] == [
        (False, True)
    ] * 2

    with ThreadPoolExecutor() as pool:
        running = pool.submit(first.choice, PROMPT, 45, cache_salt=SALT)
        first.wait_until(lambda: held_blocks(first))
        receipts = answers("forget", "receipt", "--abort")
        assert [receipt["aborted_requests"] for receipt in receipts] == [1, 0]
        assert running.result()["finish_reason"] == "abort"

    second.call("POST", "/sleep?level=1")
    status, output, _ = kvscrub("reset", *urls, closed_address, "--timeout", "5")
    assert (status, "the cache is asleep" in output) == (1, True)
    assert "erased on 1 of 3 servers; 2 FAILED" in output
    assert not has_hit(first, OTHER_SALT)
    threading.Timer(2, second.call, ["POST", "/wake_up"]).start()
    assert [attempts > 1 for attempts in answers("reset", "attempts")] == [False, True]

    for command in ("status", "audit", "forget"):
        status, output, _ = kvscrub(command, *urls)
        assert (status, SALT in output + first.log + second.log) == (0, False)
    monkeypatch.setenv("KVSCRUB_ADMIN_KEY", "wrong")
    status, output, _ = kvscrub("reset", *urls)
    assert (status, output.count("HTTP 403, this route needs the value of")) == (1, 2)
