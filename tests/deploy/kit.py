"""The files in `deploy/`, and the programs that check them."""

import os
import shutil

import pytest
import yaml

from tests.engines.host import ROOT

DEPLOY = ROOT / "deploy"
RULES, DASHBOARD = DEPLOY / "prometheus/rules.yaml", DEPLOY / "grafana/dashboard.json"
VALUES, ASCEND_VALUES = DEPLOY / "helm/values.yaml", DEPLOY / "helm/ascend.yaml"
JOB = DEPLOY / "kubernetes/forget.yaml"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def tool(name):
    search_path = f"{ROOT / '.venvs/deploy-tools/bin'}{os.pathsep}{os.environ['PATH']}"
    return shutil.which(name, path=search_path) or pytest.skip(f"no {name}; run .ci/deploy-tools")


def variables_of(container, secrets):
    """The environment that Kubernetes would give it. `secrets` is keyed by name and key."""
    variables = {}
    for entry in container["env"]:
        if "value" in entry:
            variables[entry["name"]] = entry["value"]
        elif reference := entry["valueFrom"].get("secretKeyRef"):
            place = reference["name"], reference["key"]
            if place in secrets or not reference.get("optional"):
                variables[entry["name"]] = secrets[place]
    return variables
