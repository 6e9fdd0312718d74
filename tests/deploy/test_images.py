"""The Dockerfiles' steps, in a virtual environment that borrows vLLM from this one."""

import os
import shutil
import subprocess

import pytest

from kvscrub.ascend.integration.versions import TESTED
from kvscrub.plugin.compat.versions import NEWEST, leading_numbers
from tests.deploy.kit import DEPLOY
from tests.distribution import borrowing_environment, copy_of_checkout, installed_files
from tests.engines.host import ROOT


def instructions_in(name):
    lines = (DEPLOY / "docker" / name).read_text().splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


def base_tag_of(name):
    (_, base), *_ = instructions_in(name)
    return base.partition(":v")[2]


def copy_build_context(folder):
    """`.dockerignore` leaves out everything but the names that it lists."""
    patterns = (ROOT / ".dockerignore").read_text().splitlines()
    for entry in copy_of_checkout(folder).iterdir():
        if f"!{entry.name}" not in patterns:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def test_the_base_images_are_the_newest_tested_releases():
    assert leading_numbers(base_tag_of("Dockerfile"))[:2] == NEWEST
    assert base_tag_of("Dockerfile.ascend") == TESTED[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.ascend"])
def test_the_steps_install_all_of_kvscrub_and_import_no_torch(name, wheel_environment, tmp_path):
    image, source = borrowing_environment(tmp_path / "image"), tmp_path / "source"
    # Without this environment's `kvscrub` on the path, only the new one can answer.
    variables = {
        "PATH": f"{image}/bin:{os.defpath}",
        "PYTHONPATH": "",
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    imports = ""
    for instruction, arguments in instructions_in(name):
        if instruction == "COPY":
            target = arguments.removeprefix(". ")
            copy_build_context(source)
        elif instruction == "RUN":
            command = ["/bin/sh", "-c", arguments.replace(target, str(source))]
            done = subprocess.run(
                command, cwd=image, env=os.environ | variables, stderr=subprocess.PIPE, text=True
            )
            assert done.returncode == 0, done.stderr[-3000:]
            imports += done.stderr
        else:
            assert instruction in ("ARG", "FROM")

    sources = {k: v for k, v in installed_files(image).items() if not k.endswith(".pyc")}
    assert sources == installed_files(wheel_environment)
    assert {"kvscrub", "torch"} & set(imports.split()) == {"kvscrub"}
