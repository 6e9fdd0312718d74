"""Building and installing kvscrub, without the network."""

import csv
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.engines.host import ROOT

_OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
_PIP_INSTALL = ["-m", "pip", "install", "--no-compile", *_OFFLINE]


def copy_of_checkout(folder):
    """All that git does not ignore, so that a build finds no leftovers and leaves none."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def build_wheel(scratch):
    """`build` makes an sdist, and the wheel from that."""
    checkout = copy_of_checkout(scratch / "checkout")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=checkout, check=True)
    (wheel,) = checkout.glob("dist/*.whl")
    return wheel


def borrowing_environment(folder):
    """A new environment that borrows this one's packages, but not its link to the checkout."""
    venv.create(folder, symlinks=True)
    (_site_packages(folder) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def install(requirement, folder):
    pip = [borrowing_environment(folder) / "bin/python", *_PIP_INSTALL, "--ignore-installed"]
    subprocess.run([*pip, requirement], cwd=folder, check=True)
    return folder


def install_example_vendor(scratch):
    """From a copy, as a newcomer would, into a folder that is on no search path."""
    copy = shutil.copytree(ROOT / "examples/vendor", scratch / "copy")
    subprocess.run([sys.executable, *_PIP_INSTALL, "--target", scratch / "site", copy], check=True)
    return scratch / "site"


def installed_files(environment):
    """Each one's contents, metadata and scripts aside."""
    site = _site_packages(environment)
    (record,) = site.glob("kvscrub-*.dist-info/RECORD")
    names = [row[0] for row in csv.reader(record.read_text().splitlines())]
    return {
        name: (site / name).read_bytes()
        for name in names
        if not name.startswith(("..", record.parent.name))
    }


def _site_packages(environment):
    return Path(sysconfig.get_path("purelib", vars={"base": environment}))
