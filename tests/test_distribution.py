"""kvscrub as pip installs it, away from the checkout."""

import shutil
import subprocess

import pytest

from tests.distribution import copy_of_checkout, install, installed_files

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]


def sources_in(checkout):
    """Through the links, under the names that they are to have."""
    package = checkout / "kvscrub"
    linked = [path for path in package.iterdir() if path.is_symlink()]
    return {
        str(path.relative_to(checkout)): path.read_bytes()
        for folder in (package, *linked)
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_a_wheel_built_from_the_sdist_holds_every_source_and_no_more(wheel_environment, tmp_path):
    files = installed_files(wheel_environment)
    assert "kvscrub/py.typed" in files
    assert files == sources_in(copy_of_checkout(tmp_path / "checkout"))


@pytest.mark.slow
def test_a_git_url_installs_the_same(wheel_environment, tmp_path):
    checkout = copy_of_checkout(tmp_path / "checkout")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*GIT, *command], cwd=checkout, check=True)
    environment = install(f"git+{checkout.as_uri()}", tmp_path / "environment")
    shutil.rmtree(checkout)

    assert installed_files(environment) == installed_files(wheel_environment)
    info = subprocess.check_output([environment / "bin/kvscrub", "info"], cwd=tmp_path, text=True)
    assert "vLLM loads it" in info


def test_it_does_not_fall_back_on_the_checkout(wheel_environment, tmp_path):
    program = "import kvscrub.cuda.tiles as module; print(module.__file__)"
    python = wheel_environment / "bin/python"
    found = subprocess.check_output([python, "-c", program], cwd=tmp_path, text=True)
    assert found.startswith(str(wheel_environment))
