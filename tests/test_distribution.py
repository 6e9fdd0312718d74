"""kvscrub as pip installs it, away from the checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.distribution import copy_of_checkout, install, installed_files

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]


def links_in(checkout):
    return [path for path in (checkout / "kvscrub").iterdir() if path.is_symlink()]


def sources_in(checkout):
    """Through the links, under the names that they are to have."""
    return {
        str(path.relative_to(checkout)): path.read_bytes()
        for folder in (checkout / "kvscrub", *links_in(checkout))
        for path in folder.rglob("*")
        if path.is_file()
    }


def file_of(module, environment):
    program = [environment / "bin/python", "-c", f"import {module}; print({module}.__file__)"]
    return Path(subprocess.check_output(program, cwd=environment, text=True).strip())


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


@pytest.mark.slow
def test_an_upgrade_in_the_same_checkout_holds_only_the_new_sources(tmp_path):
    checkout = copy_of_checkout(tmp_path / "checkout")
    install(checkout, tmp_path / "before")
    (checkout / "cuda/new_package").mkdir()
    (checkout / "cuda/tiles.py").rename(checkout / "cuda/new_package/__init__.py")

    assert installed_files(install(checkout, tmp_path / "after")) == sources_in(checkout)


def test_a_checkout_that_has_lost_its_links_installs_the_same(wheel_environment, tmp_path):
    """pip unpacks a link in a zip archive as a file that holds the link's target."""
    checkout = copy_of_checkout(tmp_path / "checkout")
    for link in links_in(checkout):
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))

    environment = install(checkout, tmp_path / "environment")
    assert installed_files(environment) == installed_files(wheel_environment)


def test_it_does_not_fall_back_on_the_checkout(wheel_environment):
    assert file_of("kvscrub.cuda.tiles", wheel_environment).is_relative_to(wheel_environment)


def test_an_editable_install_runs_the_checkouts_own_files(tmp_path):
    checkout = copy_of_checkout(tmp_path / "checkout")
    environment = install(f"--editable={checkout}", tmp_path / "environment")
    for folder in ("adapters", "ascend", "cuda"):
        (source := checkout / folder / "added_later.py").touch()
        assert file_of(f"kvscrub.{folder}.added_later", environment).samefile(source)
