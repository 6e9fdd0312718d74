import logging
import sys
from contextlib import ExitStack

import pytest

from tests.ascend.engine import Engine
from tests.ascend.npu_model import platform
from tests.engines.heap import freeze_survivors
from tests.sources import VLLM_ASCEND_WHEEL


@pytest.fixture
def device(pytestconfig):
    """The model of the NPU, with no fault injected."""
    from kvscrub.ascend.runtime import writer_for

    pytestconfig.npu_model.reset()
    writer_for.cache_clear()
    yield pytestconfig.npu_model
    pytestconfig.npu_model.reset()
    writer_for.cache_clear()


@pytest.fixture
def warnings():
    """What kvscrub has warned of in this test."""
    from kvscrub.ascend.direct import warn_once

    warn_once.cache_clear()
    messages = []

    def keep(record):
        if record.levelno >= logging.WARNING:
            messages.append(record.getMessage())
        return True

    # A filter, because the first engine's logging set-up would remove a handler.
    logging.getLogger("vllm.kvscrub").addFilter(keep)
    yield messages
    logging.getLogger("vllm.kvscrub").removeFilter(keep)


@pytest.fixture(scope="session")
def vllm_ascend(pytestconfig, tmp_path_factory):
    """Loads vLLM's plugins, as an engine does first. Gives the modules imported by then."""
    if not VLLM_ASCEND_WHEEL.is_dir():
        pytest.skip("no vllm-ascend is tested with this vLLM; use ./run --vllm-ascend RELEASE")
    platform.install(pytestconfig.npu_model, tmp_path_factory.mktemp("home"))
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return set(sys.modules)


@pytest.fixture
def start(vllm_ascend, device, tmp_path, monkeypatch):
    """Starts an engine from a model's config, with `settings` as KVSCRUB_ variables."""
    from vllm.distributed import parallel_state

    # 0.35 writes its settings into the current directory.
    monkeypatch.chdir(tmp_path)
    with ExitStack() as running:

        def start(config, settings=None, **options):
            running.close()
            freeze_survivors()
            for name, value in (settings or {}).items():
                monkeypatch.setenv(f"KVSCRUB_{name}", value)
            if device.soc == "310P":
                options.setdefault("mamba_ssm_cache_dtype", "float16")
            config.save_pretrained(tmp_path)
            # An engine that fails to start leaves its process groups to the next one.
            running.callback(parallel_state.destroy_distributed_environment)
            running.callback(parallel_state.destroy_model_parallel)
            engine = Engine(device, tmp_path, **options)
            running.callback(engine.shutdown)
            engine.poison()
            return engine

        yield start


@pytest.fixture
def after_allocation(vllm_ascend, monkeypatch):
    """Has a function called with the next runner, when it has its cache and kvscrub has not."""
    from tests.ascend.npu_model.worker import WithoutLayers

    def arrange(change):
        def initialize_from_config(worker, config):
            super(WithoutLayers, worker).initialize_from_config(config)
            change(worker.model_runner)

        monkeypatch.setattr(
            WithoutLayers, "initialize_from_config", initialize_from_config, raising=False
        )

    return arrange
