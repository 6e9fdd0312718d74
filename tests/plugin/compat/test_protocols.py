"""Every member of every protocol exists on the objects of a real engine."""

import asyncio
import inspect
import typing

import pytest

from kvscrub.integration import protocols as runner_protocols
from kvscrub.plugin.compat import protocols
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.processes import FORKED
from tests.engines.releases import RUNNERS, selecting

pytestmark = pytest.mark.hooks

# With the plugin on, its wrappers would hide the signatures of vLLM's methods.
OFF = {"KVSCRUB_MODE": "off"}
PROTOCOLS = {
    value
    for module in (protocols, runner_protocols)
    for value in vars(module).values()
    if inspect.isclass(value) and value.__module__ == module.__name__
}
ASYNC_PROTOCOLS = {"AsyncLLM", "AsyncMPClient"}


def check_members(value, annotation):
    """Follows the annotation through the value. Returns the names of the protocols that it met."""
    if value is None:
        return set()
    if annotation not in PROTOCOLS:
        items = [value]
        if isinstance(value, dict | list | tuple):
            items = list(value.values() if isinstance(value, dict) else value)
        inner = [one for one in typing.get_args(annotation) if not isinstance(one, list)]
        return {name for one in inner for item in items[:4] for name in check_members(item, one)}

    met = {base.__name__ for base in annotation.__mro__ if base in PROTOCOLS}
    for name, inner in typing.get_type_hints(annotation).items():
        met |= check_members(getattr(value, name), inner)
    for name, method in inspect.getmembers(annotation, inspect.isfunction):
        if not name.startswith("__"):
            _, *parameters = inspect.signature(method).parameters.values()
            if all(one.kind is not one.VAR_POSITIONAL for one in parameters):
                inspect.signature(getattr(value, name)).bind(**{one.name: 0 for one in parameters})
            assert callable(getattr(value, name))
    return met


def check_an_engine(model, options):
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, KVConnectorOutput

    with driving(model, options, watched=False) as engine:
        engine.add("running", [5, 6])
        step, manager = engine.scheduler.schedule(), engine.scheduler.kv_cache_manager
        (request_id,) = engine.scheduler.requests
        roots = [
            (engine.llm.llm_engine, protocols.LLMEngine),
            (engine.core, protocols.EngineCore),
            (engine.core.model_executor.driver_worker, protocols.WorkerWrapperBase),
            (step, protocols.SchedulerOutput),
            (manager.get_blocks(request_id), protocols.KVCacheBlocks),
            (engine.scheduler.get_kv_connector(), protocols.KVConnector),
            (LoRARequest("name", 1, "path"), protocols.LoRARequest),
            (MultiModalFeatureSpec(None, "image", "id", None), protocols.MultiModalFeatureSpec),
            (KVConnectorOutput(), protocols.KVConnectorOutput),
            (EMPTY_MODEL_RUNNER_OUTPUT, protocols.ModelRunnerOutput),
            (EngineCoreOutputs(outputs=[EngineCoreOutput("a", [])]), protocols.EngineCoreOutputs),
        ]
        return {name for root in roots for name in check_members(*root)}


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_engine_with_a_drafter_and_a_connector(cpu_host, runner):
    drafter = {"method": "eagle", "model": cpu_host.model("eagle"), "num_speculative_tokens": 2}
    options = cpu_host.engine_defaults | {
        "speculative_config": drafter,
        "kv_transfer_config": {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"},
    }
    arguments = cpu_host.model("dense"), options
    met = cpu_host.run(check_an_engine, *arguments, environment=selecting(runner) | OFF)
    assert met == {protocol.__name__ for protocol in PROTOCOLS} - ASYNC_PROTOCOLS


def check_an_async_llm(model, options):
    async def check():
        with scenarios.async_engine(model, options) as llm:
            return check_members(llm, protocols.AsyncLLM)

    return asyncio.run(check())


def test_an_async_llm(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    met = cpu_host.run(check_an_async_llm, *arguments, environment=FORKED | OFF)
    assert met >= ASYNC_PROTOCOLS
