"""What loading the plugin does to a process, and what it leaves alone."""

import subprocess
import sys
import textwrap
from types import ModuleType

import pytest

import kvscrub
from kvscrub.plugin import engine, patching, worker


def run_program(program, environment):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    return subprocess.check_output(command, env=environment, text=True).splitlines()[-1]


PATCHED_BEFORE_AND_AFTER_IMPORT = """
    import sys
    import kvscrub
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    kvscrub.plugin.register()
    early = [name for name in sys.modules if name.endswith(("engine.core", "worker_base"))]

    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def times_wrapped(method):
        ours = method.__code__.co_filename == kvscrub.plugin.patching.__file__
        return 1 + times_wrapped(method.__wrapped__) if ours else 0

    import kvscrub.plugin.patching
    added = [name for name in dir(WorkerWrapperBase) if "kvscrub" in name]
    hooks = EngineCore._initialize_kv_caches, WorkerWrapperBase.shutdown
    print(early, bool(added), hasattr(EngineCore, "scheduler"), list(map(times_wrapped, hooks)))
"""


@pytest.mark.parametrize(
    ("mode", "expected"), [("", "[] True True [1, 1]"), ("off", "[] False False [0, 0]")]
)
def test_it_patches_once_imports_no_engine_and_when_off_does_nothing(
    cpu_environment, mode, expected
):
    environment = cpu_environment | {"KVSCRUB_MODE": mode}
    assert run_program(PATCHED_BEFORE_AND_AFTER_IMPORT, environment) == expected


@pytest.mark.parametrize("patch", [engine.patch, worker.patch])
def test_a_vllm_without_the_hooks_stops_start_up(patch):
    with pytest.raises(kvscrub.KVScrubError, match=r"it has no changed\..*KVSCRUB_MODE=off"):
        patch(ModuleType("changed"))


def test_a_module_that_has_moved_stops_start_up():
    with pytest.raises(kvscrub.KVScrubError, match=r"no module json\.gone.*KVSCRUB_MODE=off"):
        patching.when_imported("json.gone", print)


@pytest.mark.parametrize("not_an_engine", [None, "model", kvscrub])
def test_status_needs_an_engine(not_an_engine):
    with pytest.raises(TypeError, match="expected a vLLM LLM or AsyncLLM"):
        kvscrub.status(not_an_engine)
