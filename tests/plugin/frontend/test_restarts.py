"""Real servers that are rolled back, or are killed and started again on one metrics folder."""

import os
import signal
import subprocess
import sys

import pytest

from tests.engines import inspector
from tests.engines.releases import RELEASE
from tests.engines.server import serving
from tests.plugin.frontend.test_routes import PROMPT, health, series, with_plugins

pytestmark = pytest.mark.skipif(RELEASE < (0, 26), reason="this release has no endpoint plugins")

# As Helm writes `on` and `off`, in an image that names its version.
STRICT = {"KVSCRUB_STRICT": "true", "KVSCRUB_RETENTION": "5m", "KVSCRUB_VERSION": "1.0.0"}
ROLLED_BACK = {"KVSCRUB_MODE": "false"}


@pytest.fixture
def environment(cpu_environment):
    return with_plugins(cpu_environment, "kvscrub", "kvscrub_routes") | STRICT


def exit_status(environment, *arguments):
    command = [sys.executable, "-m", "kvscrub", *arguments]
    return subprocess.run(command, env=environment | {"no_proxy": "127.0.0.1"}).returncode


def probes(server, environment):
    """Whether the HTTP probe and the exec probe pass."""
    return (
        server.call("GET", "/kvscrub/ready", with_key=False)[0] == 200,
        exit_status(environment, "status", "--ready", server.url) == 0,
    )


def values(server, name):
    return [value for _, value in series(server, f"kvscrub_{name}")]


def modes(server):
    return [labels["mode"] for labels, _ in series(server, "kvscrub_info")]


def kill(server):
    os.killpg(server._process.pid, signal.SIGKILL)


@pytest.mark.long
def test_a_strict_server_that_is_rolled_back_serves_and_claims_nothing(
    cpu_host, environment, tmp_path
):
    environment |= ROLLED_BACK | {"VLLM_API_KEY": "secret"}
    assert exit_status(environment, "info") == 0
    with serving(
        cpu_host.model("dense"), cpu_host.engine_defaults, environment, tmp_path
    ) as server:
        assert probes(server, environment) == (True, True)
        assert [server.complete(PROMPT)] == cpu_host.transformers_answers("dense", [PROMPT])

        assert server.json("GET", "/kvscrub/ready") == {"ready": True, "protected": False}
        assert (health(server), exit_status(environment, "status", server.url)) == (503, 1)
        (worker,) = server.json("GET", "/v1/kvscrub/status")["workers"]
        assert set(worker["settings"].values()) == {"off", "none", "keep"}
        assert (values(server, "protected"), modes(server)) == ([0], ["off"])
        assert values(server, "retention_seconds") == []
        assert "KVSCRUB_MODE is off, which overrides KVSCRUB_STRICT" in server.log


@pytest.mark.long
def test_a_server_shows_nothing_of_those_that_were_killed(cpu_host, environment, tmp_path):
    model = cpu_host.model("dense")
    options = cpu_host.engine_defaults | {"worker_extension_cls": inspector.NAME}
    environment |= {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path), "VLLM_SERVER_DEV_MODE": "1"}

    lenient = environment | {"KVSCRUB_STRICT": "off"}
    with serving(model, options, lenient, tmp_path) as server:
        server.json("POST", "/collective_rpc", {"method": "stop_clearing"})
        server.complete(PROMPT)
        server.wait_until(lambda: values(server, "protected") == [0])
        server.wait_until(lambda: values(server, "oldest_cached_seconds") > [0])
        assert values(server, "retention_seconds") == [300]
        assert probes(server, lenient) == (False, False)
        kill(server)

    changed = environment | {"KVSCRUB_MODE": "free", "KVSCRUB_RETENTION": "0"}
    with serving(model, options | {"api_server_count": 2}, changed, tmp_path) as server:
        server.wait_until(lambda: server.log.count("Application startup complete") == 2)
        # Each connection goes to either API server.
        for _ in range(10):
            assert (values(server, "protected"), modes(server)) == ([1], ["free"])
            assert values(server, "oldest_cached_seconds") == [0]
            assert values(server, "retention_seconds") == []
        server.complete(PROMPT)
        server.wait_until(
            lambda: all(values(server, "unsalted_requests_total") == [1] for _ in range(10))
        )
        assert probes(server, changed) == (True, True)
        kill(server)

    without_routes = with_plugins(environment, "kvscrub") | ROLLED_BACK
    with serving(model, options, without_routes, tmp_path) as server:
        assert "kvscrub_" not in server.call("GET", "/metrics")[1]
        assert exit_status(without_routes, "status", "--ready", server.url) == 0
        assert exit_status(without_routes, "status", server.url) == 1
