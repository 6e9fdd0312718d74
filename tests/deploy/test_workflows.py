"""The GitHub workflows: their lint, and their shell steps as a runner would run them."""

import os
import re
import subprocess
import venv

import pytest

from kvscrub.plugin.compat.versions import NEWEST, leading_numbers
from tests.deploy.kit import read_yaml, tool
from tests.distribution import copy_of_checkout
from tests.engines.host import ROOT

WORKFLOWS = ROOT / ".github/workflows"
VERSION = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[0]


def scripts_of(workflow, job):
    steps = read_yaml(WORKFLOWS / workflow)["jobs"][job]["steps"]
    return {step["name"]: step["run"] for step in steps if "run" in step}


def run_step(script, folder, programs, **variables):
    """`programs` is the folder that comes first on the path."""
    variables |= {"PATH": f"{programs}:{os.defpath}", "PYTHONPATH": ""}
    command = ["bash", "-eo", "pipefail", "-c", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, **pipes)
    return done.returncode, done.stdout


@pytest.fixture
def new_python(tmp_path):
    venv.create(tmp_path / "python", with_pip=True)
    return tmp_path / "python/bin"


def test_the_lint_finds_nothing():
    workflows = sorted(WORKFLOWS.iterdir())
    subprocess.run([tool("actionlint"), "-shellcheck", tool("shellcheck"), *workflows], check=True)


@pytest.mark.parametrize("tag", [VERSION, f"v{VERSION}.1", f"v{VERSION[:-1]}", "v*"])
def test_a_tag_that_is_not_the_version_is_refused(tag, tmp_path):
    check = scripts_of("release.yaml", "build")["Check the tag"]
    assert run_step(check, ROOT, tmp_path, GITHUB_REF_NAME=f"v{VERSION}") == (0, "")
    error = f"::error::The tag is {tag}, but pyproject.toml has the version {VERSION}.\n"
    assert run_step(check, ROOT, tmp_path, GITHUB_REF_NAME=tag) == (1, error)


@pytest.mark.parametrize(("tag", "is_early"), [("v1.0.0rc1", True), ("v1.0.0", False)])
def test_the_built_files_are_published_and_a_candidate_is_marked(tag, is_early, tmp_path):
    """This `gh` only prints its arguments."""
    (tmp_path / "gh").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "gh").chmod(0o755)
    (tmp_path / "dist").mkdir()
    for name in (files := ["dist/kvscrub.tar.gz", "dist/kvscrub.whl"]):
        (tmp_path / name).touch()
    publish = scripts_of("release.yaml", "publish")["Publish"]
    status, printed = run_step(publish, tmp_path, tmp_path, GITHUB_REF_NAME=tag)
    arguments = printed.splitlines()
    assert (status, arguments[:5]) == (0, ["release", "create", tag, *files])
    assert ("--prerelease" in arguments) == is_early


@pytest.mark.long
def test_a_release_is_built_with_nothing_but_python(new_python, tmp_path):
    checkout = copy_of_checkout(tmp_path / "checkout")
    for script in scripts_of("release.yaml", "build").values():
        status, printed = run_step(script, checkout, new_python, GITHUB_REF_NAME=f"v{VERSION}")
        assert status == 0, printed
    built = {path.name for path in (checkout / "dist").iterdir()}
    assert built == {f"kvscrub-{VERSION}-py3-none-any.whl", f"kvscrub-{VERSION}.tar.gz"}


@pytest.mark.long
def test_the_nightly_run_finds_the_newest_release(new_python, tmp_path):
    find = scripts_of("nightly.yaml", "hooks")["Find the newest release"]
    status, printed = run_step(find, tmp_path, new_python, GITHUB_ENV=str(tmp_path / "variables"))
    assert status == 0, printed
    name, release = (tmp_path / "variables").read_text().split("=")
    assert (name, leading_numbers(release) >= NEWEST) == ("RELEASE", True)
