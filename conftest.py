"""Which hardware this machine has, and what becomes of the tests that need more."""

import functools
import os
import sys

import pytest
import torch

from kvscrub.ascend.soc import A2_OR_LATER, Soc, detect_soc
from kvscrub.commands.conformance.suite.target import Target
from tests.engines.heap import collect_less_often

# `./run` puts there what only vllm-ascend needs. pytest imports Transformers, with the other
# conftest files, before it has parsed the options.
if any(argument.startswith("--npu-model") for argument in sys.argv):
    sys.path.insert(0, os.path.join(sys.prefix, "for-vllm-ascend"))


@functools.cache
def _has_nvidia_gpu():
    return torch.cuda.is_available() and not torch.version.hip


HARDWARE = {
    "cuda": ("an NVIDIA GPU", _has_nvidia_gpu),
    "ascend": ("an Ascend A2 or later", lambda: detect_soc() in A2_OR_LATER),
    "ascend_310p": ("an Ascend 310P", lambda: detect_soc() is Soc.ASCEND_310P),
}
MARKER_OF_MODEL = {"310P": "ascend_310p", "A2": "ascend"}
PATHS_FOR_MODEL = (
    "kvscrub/ascend/conformance",
    "kvscrub/commands/conformance",
    "tests/adapters/test_non_finite.py",
    "tests/adapters/test_readers.py",
    "tests/ascend",
)
# A 310P's default, which a program that uses the library may keep. A server turns it off.
_WITH_JIT_COMPILE = Target("ascend-310p", "npu")


@pytest.fixture(
    params=[
        pytest.param(Target("torch", "cpu"), id="torch-cpu"),
        pytest.param(Target("cuda", "cpu"), id="cuda-interpreted"),
        pytest.param(Target("torch", "cuda"), id="torch-gpu", marks=pytest.mark.cuda),
        pytest.param(Target("cuda", "cuda"), id="cuda-gpu", marks=pytest.mark.cuda),
        pytest.param(Target("ascend", "npu"), id="ascend", marks=pytest.mark.ascend),
        pytest.param(Target("torch", "npu"), id="torch-ascend", marks=pytest.mark.ascend),
        pytest.param(Target("ascend-310p", "npu"), id="310p", marks=pytest.mark.ascend_310p),
        pytest.param(Target("torch", "npu"), id="torch-310p", marks=pytest.mark.ascend_310p),
        pytest.param(_WITH_JIT_COMPILE, id="310p-jit-compile", marks=pytest.mark.ascend_310p),
    ]
)
def target(request):
    """Every built-in back end, for the conformance suite and for `tests/adapters`."""
    if request.param.device == "npu":
        torch.npu.set_compile_mode(jit_compile=request.param is _WITH_JIT_COMPILE)
    if request.param == Target("cuda", "cpu"):
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("on this machine Triton compiles its kernels")
        from kvscrub.harness.interpreter.speed import speed_up_interpreter

        speed_up_interpreter()
    return request.param


def pytest_addoption(parser):
    parser.addoption(
        "--require-hardware",
        action="store_true",
        help="fail, rather than skip, the selected tests whose hardware is absent",
    )
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption("--steps", type=int, default=600, help="for each run of the state machine")
    parser.addoption(
        "--npu-model",
        choices=[soc + triton for soc in MARKER_OF_MODEL for triton in ("", "+triton")],
        help="run the Ascend tests, and no others, on a model of this chip",
    )


def pytest_configure(config):
    collect_less_often()
    for marker, (hardware, _) in HARDWARE.items():
        config.addinivalue_line("markers", f"{marker}: needs {hardware}")
    # Triton reads this on import, so one process either interprets its kernels or compiles them.
    if not _has_nvidia_gpu():
        os.environ["TRITON_INTERPRET"] = "1"

    config.addinivalue_line("markers", "hooks: reaches a part of vLLM that differs by release")
    config.addinivalue_line("markers", "whole_gpu: on a GPU, lets vLLM size the cache by default")
    config.addinivalue_line("markers", "slow: left to CI, unless -m is given")
    config.addinivalue_line("markers", "long: too slow for CI, and skipped without --long")
    config.addinivalue_line("markers", "npu_model(*socs): looks inside the model of these chips")
    config.npu_model = None
    if chosen := config.getoption("--npu-model"):
        from tests.ascend.npu_model import libraries

        soc, _, with_triton = chosen.partition("+")
        if not with_triton:
            sys.modules["triton"] = None
        config.npu_model = libraries.install(soc)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """By default xdist deals out long runs of tests, and one process gets most of the engines."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.getoption("dist") == "load" else None


def pytest_ignore_collect(collection_path, config):
    """The model takes over the process, and the other tests need it as it was."""
    if config.npu_model and collection_path.name.startswith("test_"):
        paths = (config.rootpath / path for path in PATHS_FOR_MODEL)
        return not any(map(collection_path.is_relative_to, paths)) or None
    return None


def pytest_itemcollected(item):
    if "deployed" in item.fixturenames:
        item.add_marker("whole_gpu")


def pytest_collection_modifyitems(config, items):
    if model := config.npu_model:

        def is_for_model(item):
            marker = item.get_closest_marker("npu_model")
            is_for_hardware = item.get_closest_marker(MARKER_OF_MODEL[model.soc])
            return model.soc in marker.args if marker else is_for_hardware

        config.hook.pytest_deselected(items=[item for item in items if not is_for_model(item)])
        items[:] = filter(is_for_model, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("npu_model") and not item.config.npu_model:
        pytest.skip("needs a process of its own; give --npu-model")
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("too slow for CI; give --long")
    for marker, (hardware, is_present) in HARDWARE.items():
        if item.get_closest_marker(marker) and not is_present():
            reason = f"needs {hardware}, and this machine has none"
            if item.config.getoption("--require-hardware"):
                pytest.fail(reason, pytrace=False)
            pytest.skip(reason)
