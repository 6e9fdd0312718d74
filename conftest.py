"""Which hardware this machine has, and what becomes of the tests that need more."""

import functools
import os

import pytest
import torch

from kvscrub.ascend.soc import Soc, detect_soc


@functools.cache
def _has_nvidia_gpu():
    return torch.cuda.is_available() and not torch.version.hip


HARDWARE = {
    "cuda": ("an NVIDIA GPU", _has_nvidia_gpu),
    "ascend": ("an Ascend A2 or later", lambda: detect_soc() not in (None, Soc.ASCEND_310P)),
    "ascend_310p": ("an Ascend 310P", lambda: detect_soc() is Soc.ASCEND_310P),
}


def pytest_addoption(parser):
    parser.addoption(
        "--require-hardware",
        action="store_true",
        help="fail, rather than skip, the selected tests whose hardware is absent",
    )


def pytest_configure(config):
    for marker, (hardware, _) in HARDWARE.items():
        config.addinivalue_line("markers", f"{marker}: needs {hardware}")
    # Triton reads this on import, so one process either interprets its kernels or compiles them.
    if not _has_nvidia_gpu():
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker, (hardware, is_present) in HARDWARE.items():
        if item.get_closest_marker(marker) and not is_present():
            reason = f"needs {hardware}, and this machine has none"
            if item.config.getoption("--require-hardware"):
                pytest.fail(reason, pytrace=False)
            pytest.skip(reason)
