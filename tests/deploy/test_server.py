"""A real server with the Helm values' variables, and a real Prometheus that scrapes it."""

import json
import re
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import contextmanager

import pytest
import yaml

from tests.deploy.kit import DASHBOARD, JOB, RULES, VALUES, read_yaml, tool, variables_of
from tests.engines import scenarios
from tests.engines.host import process_group
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE
from tests.engines.server import serving

pytestmark = [pytest.mark.long, pytest.mark.skipif(RELEASE < (0, 26), reason="has no routes")]

# A Secret that was made from a file or a pipe ends with a newline.
SECRETS = {
    ("kvscrub", "admin-key"): "key-of-admins\n",
    ("kvscrub", "api-key"): "key-of-clients",
    ("kvscrub-forget", "salt"): "salt-of-a-tenant\n",
}
PROMPT = scenarios.random_prompt(1, 34)
# What Grafana puts into a query, with "All" chosen.
GRAFANA = {"$job": ".+", "$instance": ".+", "$__rate_interval": "1m", "$__range": "1h"}


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/api/v1"

    def ask(self, path, **parameters):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self._url}/{path}?{urllib.parse.urlencode(parameters)}") as response:
            return json.load(response)["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.ask("query", query=query)["result"]]

    def alerts(self):
        """The names of those that fire, or will once their `for` has passed."""
        return {alert["labels"]["alertname"] for alert in self.ask("alerts")["alerts"]}


@contextmanager
def scraping(server, scratch):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    target = {"targets": [server.url.removeprefix("http://")]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "any-name", "static_configs": [target]}],
    }
    (scratch / "prometheus.yaml").write_text(yaml.safe_dump(config))
    command = [tool("prometheus"), "--config.file=prometheus.yaml", "--storage.tsdb.path=series"]
    command += [f"--web.listen-address=127.0.0.1:{port}"]
    log = scratch / "prometheus.log"
    with log.open("wb") as output, process_group(command, cwd=scratch, stderr=output):
        server.wait_until(lambda: "ready to receive web requests" in log.read_text())
        prometheus = Prometheus(port)
        server.wait_until(lambda: prometheus.values("sum_over_time(up[1m]) > 3"))
        yield prometheus


@pytest.fixture
def pod(cpu_host, cpu_environment, tmp_path):
    """Starts the server and Prometheus. Keyword arguments change the values' variables."""
    tool("prometheus")

    @contextmanager
    def start(**changes):
        variables = variables_of(read_yaml(VALUES)["servingEngineSpec"], SECRETS) | changes
        variables["VLLM_PLUGINS"] += ",kvscrub_interpreter"
        # The chart sets the first. With the second, a test can call the worker.
        variables |= {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path), "VLLM_SERVER_DEV_MODE": "1"}
        variables |= {"VLLM_API_KEY": SECRETS["kvscrub", "api-key"], "TORCHDYNAMO_DISABLE": "1"}
        scribbler = "tests.plugin.frontend.test_corrupt_requests.Scribbler"
        options = cpu_host.engine_defaults | {"worker_extension_cls": scribbler}
        environment = cpu_environment | FORKED | variables
        with (
            serving(cpu_host.model("dense"), options, environment, tmp_path) as server,
            scraping(server, tmp_path) as prometheus,
        ):
            yield server, prometheus

    return start


def is_ready(server):
    probe = read_yaml(VALUES)["servingEngineSpec"]["readinessProbe"]["httpGet"]
    return server.call("GET", probe["path"], with_key=False)[0] == 200


def as_grafana_sends(query):
    return re.sub(r"\$\w+", lambda variable: GRAFANA[variable[0]], query)


def panels_of(prometheus):
    """For each panel's title, the values of each of its queries."""
    return {
        panel["title"]: [prometheus.values(as_grafana_sends(t["expr"])) for t in panel["targets"]]
        for panel in json.loads(DASHBOARD.read_text())["panels"]
    }


def count_servers(prometheus):
    panels = panels_of(prometheus)
    titles = "Protected servers", "Unprotected servers", "Servers without kvscrub"
    return [sum(panels[title][0]) for title in titles]


def check_that_the_menus_list_the_server(server, prometheus):
    _, *menus = json.loads(DASHBOARD.read_text())["templating"]["list"]
    for menu, wanted in zip(menus, ["any-name", server.url.removeprefix("http://")], strict=True):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", menu["query"]).groups()
        match = {"match[]": as_grafana_sends(selector)}
        assert prometheus.ask(f"label/{label}/values", **match) == [wanted]


def check_that_the_job_erases_a_tenant(server, environment):
    server.choice(PROMPT, 1, cache_salt=SECRETS["kvscrub-forget", "salt"].strip())
    (container,) = read_yaml(JOB)["spec"]["template"]["spec"]["containers"]
    variables = variables_of(container, SECRETS) | {"no_proxy": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", *container["command"], server.url],
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    (entry,) = json.loads(done.stdout)["servers"]
    assert (entry["receipt"]["salt_seen"], entry["receipt"]["blocks"]) == (True, 3)
    assert not any(secret.strip() in done.stdout + done.stderr for secret in SECRETS.values())
    # The Job has little memory, and on Ascend no driver for torch to load.
    assert "torch" not in done.stderr.split()


def test_a_protected_server(pod, engine_environment):
    """One test, because a server is slow to start."""
    with pod(KVSCRUB_RETENTION="1h") as (server, prometheus):
        assert is_ready(server)
        check_that_the_job_erases_a_tenant(server, engine_environment)
        server.complete(PROMPT)
        server.wait_until(lambda: prometheus.values("kvscrub_cached_blocks > 0"))

        panels = panels_of(prometheus)
        assert [title for title, queries in panels.items() if not all(queries)] == []
        assert count_servers(prometheus) == [1, 0, 0]
        assert (panels["Corrupt blocks"], panels["Failed requests"]) == ([[0]], [[0]])
        check_that_the_menus_list_the_server(server, prometheus)
        assert prometheus.alerts() == set()

        # A sound server is never overdue, so this only shows that the rule's two series match.
        (group,) = read_yaml(RULES)["groups"]
        rules = {rule["alert"]: rule["expr"] for rule in group["rules"]}
        (overdue,) = prometheus.values(rules["KvscrubRetentionOverdue"].partition(">")[0])
        assert -3600 < overdue < 0

        server.json("POST", "/collective_rpc", {"method": "damage_cache_in_step", "args": [3]})
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 8, "ignore_eos": True}
        assert server.call("POST", "/v1/completions", body)[0] == 500
        wanted = {"KvscrubCorruptBlocks", "KvscrubFailingRequests"}
        server.wait_until(lambda: prometheus.alerts() == wanted)
        panels = panels_of(prometheus)
        assert min(panels["Corrupt blocks"] + panels["Failed requests"]) >= [1]


def test_a_server_that_is_rolled_back_is_ready_and_raises_an_alert(pod):
    with pod(KVSCRUB_MODE="off") as (server, prometheus):
        assert is_ready(server)
        assert prometheus.alerts() == {"KvscrubNotProtecting"}
        assert count_servers(prometheus) == [0, 1, 0]


def test_a_server_without_kvscrub_is_not_ready_and_raises_an_alert(pod):
    with pod(VLLM_PLUGINS="lora_filesystem_resolver") as (server, prometheus):
        assert not is_ready(server)
        assert prometheus.alerts() == {"KvscrubAbsent"}
        assert count_servers(prometheus) == [0, 0, 1]
        check_that_the_menus_list_the_server(server, prometheus)
