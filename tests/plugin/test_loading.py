"""What loading the plugin does to a process, and what it leaves alone."""

import inspect
import operator
import subprocess
import sys
import textwrap
from types import ModuleType

import pytest

import kvscrub
from kvscrub.plugin import patching
from kvscrub.plugin.engine.startup import patch_engine
from kvscrub.plugin.worker.hooks import patch_worker
from tests.engines import scenarios

LOAD_THEN_IMPORT = """
    import os
    import sys
    from vllm.plugins import load_general_plugins

    for mode in ("", "off"):
        # Forked, so that the two modes share the slow import.
        if os.fork():
            os.wait()
            continue
        os.environ["KVSCRUB_MODE"] = mode
        load_general_plugins()
        finders = len(sys.meta_path)
        sys.modules["kvscrub.plugin"].register()
        assert len(sys.meta_path) == finders, "patched twice"
        early = [name for name in sys.modules if name.endswith(("engine.core", "worker_base"))]

        from vllm.v1.engine.core import EngineCore
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        patched = "kvscrub" in str(dir(WorkerWrapperBase)), hasattr(EngineCore, "scheduler")
        print("result:", early, *patched, flush=True)
        os._exit(0)
"""


@pytest.mark.slow
def test_it_patches_once_imports_no_engine_and_when_off_does_nothing(cpu_environment):
    command = [sys.executable, "-c", textwrap.dedent(LOAD_THEN_IMPORT)]
    lines = subprocess.check_output(command, env=cpu_environment, text=True).splitlines()
    results = [line for line in lines if line.startswith("result:")]
    assert results == ["result: [] True True", "result: [] False False"]


def test_a_table_of_patches_is_removed_by_one_call():
    class Worker:
        def double(self, value):
            return 2 * value

    instance = Worker()
    instance.negate = operator.neg
    patches = patching.Patches(
        patching.Patch(instance, name, lambda original, value: original(value) + 1)
        for name in ("double", "negate")
    )
    for _ in range(2):
        patches.install()
        assert (instance.double(3), instance.negate(3)) == (7, -2)
        assert list(inspect.signature(instance.double).parameters) == ["value"]
        patches.uninstall()
        assert vars(instance) == {"negate": operator.neg}


def test_a_wrapper_calls_the_method_that_the_class_has_now():
    class Worker:
        def wake_up(self):
            return "old"

    instance = Worker()
    patch = patching.Patch(instance, "wake_up", lambda original: f"wrapped {original()}")
    patching.Patches([patch]).install()
    Worker.wake_up = lambda self: "new"
    assert instance.wake_up() == "wrapped new"


def use_an_engine_without_its_constructor():
    """As vLLM's own tests do."""
    scenarios.prepare_vllm()
    from vllm.v1.engine.core import EngineCore

    engine, scheduler, executor = object.__new__(EngineCore), object(), object()
    engine.scheduler, engine.model_executor = scheduler, executor
    assert (engine.scheduler, engine.model_executor) == (scheduler, executor)
    del engine.scheduler
    assert not hasattr(engine, "scheduler")


def test_an_engine_that_skips_its_constructor_is_left_alone(cpu_host):
    cpu_host.run(use_an_engine_without_its_constructor)


def test_an_attribute_that_is_replaced_after_the_constructor_is_hooked_again():
    class Engine:
        def __init__(self):
            self.scheduler = "first"

    seen = []
    patching.after_assignment(Engine, "scheduler", lambda engine, value: seen.append(value))
    Engine().scheduler = "second"
    assert seen == ["first", "second"]


def test_an_attribute_that_the_class_never_sets_is_no_hook():
    class Engine:
        def __init__(self):
            self.planner = None

    with pytest.raises(kvscrub.KVScrubError, match=r"it has no Engine\.scheduler"):
        patching.after_assignment(Engine, "scheduler", print)


@pytest.mark.parametrize("patch", [patch_engine, patch_worker])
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
