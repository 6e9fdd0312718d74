"""The calls between processes: each has a handler, and mypy checks both of its ends."""

import re
import subprocess
import sys

import pytest

from kvscrub.plugin.messages import engine_calls, worker_calls
from kvscrub.plugin.messages.rpc import EngineCall, WorkerCall
from tests.engines.driver import driving
from tests.engines.host import ROOT
from tests.engines.releases import RELEASE

USES = """\
from kvscrub.plugin.compat.protocols import EngineCore, LLMEngine, WorkerWrapperBase
from kvscrub.plugin.frontend.client import call_engine
from kvscrub.plugin.messages import engine_calls, worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.worker import startup

def use(llm: LLMEngine, engine: EngineCore, wrapper: type[WorkerWrapperBase]) -> None:
    call_workers(engine, worker_calls.status)[0]["protected"]
    call_engine(llm, engine_calls.reset, True)
    worker_calls.enable.add_handler(wrapper, startup.enable)
    call_workers(engine, worker_calls.enabel, 8, None)  # a misspelt name
    call_workers(engine, worker_calls.enable, "8", None)  # a wrong type
    call_workers(engine, worker_calls.enable)  # a missing argument
    call_workers(engine, worker_calls.enable, 8, connector_status=None)  # keywords are not sent
    call_workers(engine, engine_calls.reset, True)  # the wrong process
    call_engine(llm, engine_calls.reset, True).upper()  # an answer that may be None
    worker_calls.enable.add_handler(wrapper, startup.disable)  # the wrong handler
    engine.scheduler.kv_cache_manager.block_pool.blocks[0].ref_count  # not vLLM's name
"""


def kvscrub_methods(model, options):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    with driving(model, options, watched=False) as driver:
        return [
            {name for name in vars(owner) if name.startswith("kvscrub_")}
            for owner in (driver.core, WorkerWrapperBase)
        ]


def test_every_declared_call_has_a_handler(cpu_host):
    declared = [
        {call.method for call in vars(module).values() if isinstance(call, kind)}
        for module, kind in ((engine_calls, EngineCall), (worker_calls, WorkerCall))
    ]
    assert all(declared)
    assert (
        cpu_host.run(kvscrub_methods, cpu_host.model("dense"), cpu_host.engine_defaults) == declared
    )


@pytest.mark.slow
@pytest.mark.skipif(RELEASE < (0, 35), reason="mypy does not read vLLM, so one release will do")
def test_mypy_refuses_each_wrong_use_and_no_other(tmp_path):
    (tmp_path / "uses.py").write_text(USES)
    command = [sys.executable, "-m", "mypy", tmp_path / "uses.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    refused = {int(number) for number in re.findall(r"uses\.py:(\d+): error", output)}
    wrong = {number for number, line in enumerate(USES.splitlines(), 1) if "#" in line}
    assert refused == wrong, output
