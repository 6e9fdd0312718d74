"""The Helm values. `VLLM_STACK_CHART` names the `helm` folder of vllm-project/production-stack."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from kvscrub.commands.vllm_plugins import describe_vllm_plugins
from tests.deploy.kit import (
    ASCEND_VALUES,
    DASHBOARD,
    DEPLOY,
    JOB,
    RULES,
    VALUES,
    read_yaml,
    tool,
    variables_of,
)

SECRETS = {("kvscrub", "admin-key"): "key-of-admins"}
MODEL = DEPLOY / "helm/model.yaml"
MONITORING = [
    f"--set-file=kvscrub.rules={RULES},kvscrub.dashboard={DASHBOARD}",
    "--set=servingEngineSpec.serviceMonitor.enabled=true",
]


def variables_in(values):
    return variables_of(read_yaml(values)["servingEngineSpec"], SECRETS)


def test_the_list_of_plugins_adds_the_routes_and_drops_nothing(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", variables_in(VALUES)["VLLM_PLUGINS"])
    plugins = describe_vllm_plugins()
    assert plugins["with_routes"] == ["kvscrub_routes"]
    assert plugins["dropped"] == plugins["unknown"] == []


def test_the_values_for_ascend_add_only_its_plugins():
    unpacked = sorted(Path(sys.prefix).parent.glob("vllm-*/vllm-ascend-*/*.dist-info"))
    if not unpacked:
        pytest.skip("no vllm-ascend; run ./run --vllm-ascend 0.35.0rc1 true")
    common, ascend = variables_in(VALUES), variables_in(ASCEND_VALUES)
    added = set(ascend.pop("VLLM_PLUGINS").split(",")) ^ set(common.pop("VLLM_PLUGINS").split(","))
    assert ascend == common
    for folder in unpacked:
        entries = metadata.Distribution.at(folder).entry_points
        assert added == {entry.name for entry in entries if entry.group.startswith("vllm.")}


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    """Gives the objects that `helm template` makes of the values and of more options."""
    source = os.environ.get("VLLM_STACK_CHART") or pytest.skip("VLLM_STACK_CHART is not set")
    chart = shutil.copytree(source, tmp_path_factory.mktemp("helm") / "chart")
    # Helm would want the sub-charts downloaded, although they are off.
    description = read_yaml(chart / "Chart.yaml") | {"dependencies": []}
    (chart / "Chart.yaml").write_text(yaml.safe_dump(description))

    def render(*options):
        command = [tool("helm"), "template", "vllm", chart, "-f", MODEL, "-f", VALUES, *options]
        return [each for each in yaml.safe_load_all(subprocess.check_output(command)) if each]

    return render


def named(objects, name):
    (found,) = [each for each in objects if each["metadata"]["name"] == name]
    return found


def engine_in(objects):
    return named(objects, "vllm-qwen-deployment-vllm")["spec"]


def matches(selector, described):
    return selector.items() <= described.get("metadata", {}).get("labels", {}).items()


@pytest.mark.parametrize("values", [VALUES, ASCEND_VALUES], ids=["cuda", "ascend"])
def test_the_variables_the_secret_and_the_probe_reach_the_engine(render, values):
    pod = engine_in(render("-f", values))["template"]["spec"]
    (container,) = pod["containers"]
    variables = variables_of(container, SECRETS)
    assert variables.items() >= variables_in(values).items()
    assert (variables["KVSCRUB_STRICT"], variables["KVSCRUB_ADMIN_KEY"]) == ("on", "key-of-admins")
    assert container["readinessProbe"]["httpGet"] == {"path": "/kvscrub/ready", "port": 8000}
    assert container["livenessProbe"]["httpGet"] == {"path": "/health", "port": 8000}
    assert "--enable-prefix-caching" in container["command"]
    assert pod.get("runtimeClassName") == ("nvidia" if values == VALUES else None)


def test_a_rollback_replaces_the_pods_and_stops_none_first(render, tmp_path):
    (edited := tmp_path / "values.yaml").write_text(VALUES.read_text().replace("allocate", "off"))
    engine = engine_in(render("-f", edited))
    (container,) = engine["template"]["spec"]["containers"]
    assert {"name": "KVSCRUB_MODE", "value": "off"} in container["env"]
    assert engine["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_the_jobs_service_has_every_engine_pod_and_no_other(render):
    (model,) = read_yaml(MODEL)["servingEngineSpec"]["modelSpec"]
    models = json.dumps([model, model | {"name": "second"}])
    objects = render(f"--set-json=servingEngineSpec.modelSpec={models}")
    job = read_yaml(JOB)
    (url,) = job["spec"]["template"]["spec"]["containers"][0]["args"]
    name, port = url.split(":")
    service = named(objects, name)["spec"]
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)

    pods = {
        each["metadata"]["name"]: each["spec"]["template"]
        for each in [*objects, job]
        if each["kind"] in ("Deployment", "Job")
    }
    selected = [name for name, pod in pods.items() if matches(service["selector"], pod)]
    assert selected == ["vllm-qwen-deployment-vllm", "vllm-second-deployment-vllm"]
    assert "vllm-deployment-router" in pods
    # A headless service maps no ports, so the Job must name the container's own.
    assert pods[selected[0]]["spec"]["containers"][0]["ports"][0]["containerPort"] == int(port)


def test_the_rules_and_the_dashboard_arrive_unchanged_and_only_if_given(render):
    objects = render(*MONITORING)
    rule, dashboard = named(objects, "vllm-kvscrub"), named(objects, "vllm-kvscrub-dashboard")
    assert (rule["spec"], rule["metadata"]["labels"]) == (read_yaml(RULES), {"release": "vllm"})
    assert dashboard["data"] == {"kvscrub.json": DASHBOARD.read_text()}
    assert dashboard["metadata"]["labels"] == {"grafana_dashboard": "1"}

    rule = named(render(*MONITORING, "--set=kvscrub.prometheusRelease=other"), "vllm-kvscrub")
    assert rule["metadata"]["labels"] == {"release": "other"}
    assert [each for each in render() if "kvscrub" in each["metadata"]["name"]] == []


def test_each_pod_is_scraped_once_under_the_name_that_the_rules_know(render):
    objects = render(*MONITORING)
    selector = named(objects, "vllm-engine-servicemonitor")["spec"]["selector"]["matchLabels"]
    scraped = [each for each in objects if each["kind"] == "Service" and matches(selector, each)]
    assert scraped == [named(objects, "vllm-qwen-engine-service")]
    (container,) = engine_in(objects)["template"]["spec"]["containers"]
    assert f'up{{container="{container["name"]}"}}' in RULES.read_text()
