"""`examples/strict_server.sh` and its readiness check, beside a stock server."""

import json
import shutil
import socket
import time

import pytest

from tests.engines import inspector, scenarios
from tests.engines.host_pools import slots_with_data
from tests.engines.processes import FORKED, SPAWNED
from tests.engines.server import serving
from tests.examples.support import EXAMPLES, STOCK, run_to_end

SERVE, WAIT = EXAMPLES / "strict_server.sh", EXAMPLES / "wait_until_protected.sh"
KEYS = {"VLLM_API_KEY": "key-of-clients", "KVSCRUB_ADMIN_KEY": "key-of-admins"}
FIRST, SECOND = scenarios.random_prompt(1, 34), scenarios.random_prompt(2, 34)
RETENTION_SECONDS = 8
CONNECTORS = ["OffloadingConnector", "SimpleCPUOffloadConnector"]


class PoolInspector(inspector.Inspector):
    def count_offloaded(self):
        return len(slots_with_data())


@pytest.fixture
def environment(cpu_environment):
    """vLLM's development routes let the tests call the worker."""
    settings = {"VLLM_SERVER_DEV_MODE": "1", "TORCHDYNAMO_DISABLE": "1", "no_proxy": "127.0.0.1"}
    return cpu_environment | FORKED | KEYS | settings


@pytest.fixture
def options(cpu_host):
    return cpu_host.engine_defaults | {
        "worker_cls": "tests.examples.workers.ServerWorker",
        "worker_extension_cls": f"{__name__}.PoolInspector",
    }


def call_worker(server, method):
    return server.json("POST", "/collective_rpc", {"method": method})["results"][0]


def count_loads(server):
    return int(call_worker(server, "count_loads"))


def count_offloaded(server):
    return int(call_worker(server, "count_offloaded"))


def status_of(server):
    (worker,) = server.json("GET", "/v1/kvscrub/status")["workers"]
    return worker


def status_of_completion(server, prompt):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 1}
    return server.call("POST", "/v1/completions", body)[0]


def is_cache_zero(server):
    audit = server.json("GET", "/v1/kvscrub/audit")
    return not (audit["cached_blocks"] or audit["held_blocks"] or audit["free_with_data"])


@pytest.mark.long
def test_the_server(cpu_host, options, environment, tmp_path):
    """One test, because a server is slow to start."""
    first, second = cpu_host.transformers_answers("dense", [FIRST, SECOND])
    environment |= {"KVSCRUB_RETENTION": f"{RETENTION_SECONDS}s", "OFFLOAD_GIB": "0.05"}
    with serving(cpu_host.model("dense"), options, environment, tmp_path, [SERVE]) as server:
        server.admin_key = ""
        assert run_to_end([WAIT, server.url], environment)[0] == 0
        assert server.call("GET", "/kvscrub/health", with_key=False)[0] == 200
        assert server.call("GET", "/v1/models", with_key=False)[0] == 401
        assert server.call("POST", "/v1/kvscrub/reset")[0] == 403
        server.admin_key = KEYS["KVSCRUB_ADMIN_KEY"]
        assert status_of(server)["details"]["connector"] == "OffloadingConnector"

        assert server.complete(FIRST) == first
        assert not is_cache_zero(server)
        server.wait_until(lambda: is_cache_zero(server))
        assert status_of(server)["cleared_by_cause"]["retention"]["blocks"] == 2

        # The offloaded copy outlives neither the retention nor a reset.
        server.wait_until(lambda: not count_offloaded(server))
        assert (server.complete(FIRST), count_loads(server)) == (first, 0)
        server.wait_until(lambda: count_offloaded(server))
        assert server.json("POST", "/v1/kvscrub/reset")["connectors_not_reset"] == []
        assert not count_offloaded(server)
        assert (server.complete(FIRST), count_loads(server)) == (first, 0)

        assert server.complete(SECOND) == second
        call_worker(server, "damage_cache")
        assert server.complete(SECOND) == second
        assert status_of(server)["nan_requests"]["recovered"] == 1

        call_worker(server, "stop_clearing")
        assert status_of_completion(server, FIRST) == 500
        assert "KVSCRUB_STRICT" in server.log
    assert [name for name, key in KEYS.items() if key in server.log] == []


def check_a_long_prompt_is_forgotten(host, options, environment, scratch, connector):
    model = shutil.copytree(host.model("dense"), scratch / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 1024}
    (model / "config.json").write_text(json.dumps(config))
    options |= {"max_model_len": 1024, "num_gpu_blocks_override": 160}
    options |= {"enable_prompt_tokens_details": True}
    is_simple = connector == "SimpleCPUOffloadConnector"
    environment |= {"OFFLOAD_GIB": "0.05", "VLLM_USE_SIMPLE_KV_OFFLOAD": str(int(is_simple))}
    prompt, blocks = scenarios.random_prompt(3, 1000), 62

    def count_hits(salt):
        body = {"prompt": prompt, "max_tokens": 3, "ignore_eos": True, "cache_salt": salt}
        usage = server.json("POST", "/v1/completions", body)["usage"]
        return (usage["prompt_tokens_details"] or {"cached_tokens": 0})["cached_tokens"]

    with serving(str(model), options, environment, scratch, [SERVE]) as server:
        assert status_of(server)["details"]["connector"] == connector
        assert (count_hits("leaves"), count_hits("stays")) == (0, 0)
        server.wait_until(lambda: count_offloaded(server) == 2 * blocks)
        receipt = server.json("POST", "/v1/kvscrub/forget", {"cache_salt": "leaves"})
        assert (receipt["offloaded_blocks"], receipt["not_reached"]) == (blocks, [])
        assert count_offloaded(server) == blocks
        server.wait_until(lambda: server.json("POST", "/reset_prefix_cache")["success"])
        assert (count_hits("leaves"), count_hits("stays")) == (0, 16 * blocks)

        server.wait_until(lambda: server.call("POST", "/v1/kvscrub/reset")[0] == 200)
        assert (count_offloaded(server), count_hits("stays")) == (0, 0)


@pytest.mark.long
@pytest.mark.parametrize("connector", CONNECTORS)
def test_a_forgotten_prompt_hits_nothing(cpu_host, options, environment, tmp_path, connector):
    check_a_long_prompt_is_forgotten(cpu_host, options, environment, tmp_path, connector)


@pytest.mark.cuda
@pytest.mark.parametrize("connector", CONNECTORS)
def test_the_same_on_a_gpu(gpu_host, engine_environment, tmp_path, connector):
    options = gpu_host.engine_defaults | {"worker_extension_cls": f"{__name__}.PoolInspector"}
    settings = {"VLLM_SERVER_DEV_MODE": "1", "no_proxy": "127.0.0.1"}
    environment = engine_environment | SPAWNED | KEYS | settings
    check_a_long_prompt_is_forgotten(gpu_host, options, environment, tmp_path, connector)


@pytest.mark.long
def test_a_stock_server_keeps_old_blocks_and_samples_a_nan(
    cpu_host, options, environment, tmp_path
):
    (right,) = cpu_host.transformers_answers("dense", [SECOND])
    options |= {"kv_offloading_size": 0.05, "api_key": KEYS["VLLM_API_KEY"]}
    with serving(cpu_host.model("dense"), options, environment | STOCK, tmp_path) as server:
        assert run_to_end([WAIT, server.url], environment)[0] == 1
        assert server.complete(SECOND) == right
        time.sleep(RETENTION_SECONDS + 1)
        call_worker(server, "damage_cache")
        # Triton's interpreter raises in the sampler, where a GPU picks a token.
        assert status_of_completion(server, SECOND) == 500
        assert "All-NaN slice encountered" in server.log


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"VLLM_API_KEY": ""}, "set VLLM_API_KEY"),
        ({"KVSCRUB_ADMIN_KEY": ' "" '}, "set KVSCRUB_ADMIN_KEY"),
        ({"VLLM_PLUGINS": "kvscrub_interpreter"}, "kvscrub would not protect this server"),
    ],
    ids=["no-api-key", "blank-admin-key", "plugin-not-listed"],
)
def test_the_script_refuses_before_it_starts_vllm(environment, tmp_path, change, reason):
    command = [SERVE, tmp_path, "--host=127.0.0.1", "--port=0"]
    status, printed = run_to_end(command, environment | change)
    assert (status, reason in printed) == (2, True), printed
    assert [name for name, key in KEYS.items() if key in printed] == []


def test_the_readiness_check_waits_and_then_gives_up(environment):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url, started = f"127.0.0.1:{not_listening.getsockname()[1]}", time.monotonic()
        status, printed = run_to_end([WAIT, url, "2"], environment)
    assert (status, "refused" in printed) == (2, True), printed
    assert time.monotonic() - started >= 1
