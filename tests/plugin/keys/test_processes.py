"""Updates where the engine, its ranks or its peer are in processes of their own."""

import asyncio
import json
import sys

import pytest

from tests.engines import scenarios
from tests.engines.adapters import LORA, merged, save_adapter
from tests.engines.driver import Driver
from tests.engines.host import ROOT
from tests.engines.nixl_pair import output_of, pair
from tests.engines.processes import FORKED
from tests.engines.weights import NEW, OLD, Checkpoints, load
from tests.examples import support
from tests.executors.test_executors import EXTERNAL, ISOLATED, TORCHRUN
from tests.plugin.connectors.test_nixl import PULL, decode
from tests.plugin.keys.test_updates import CACHING, PROMPT


def update_a_server(model, options, folder):
    from vllm.lora.request import LoRARequest

    checkpoints = Checkpoints(model)

    async def ask(llm, name, adapter=None):
        prompt, sampling = scenarios.salted(PROMPT[:18], None), scenarios.greedy(1, logprobs=0)
        return [one async for one in llm.generate(prompt, sampling, name, lora_request=adapter)][-1]

    async def update():
        with scenarios.async_engine(model, options) as llm:
            results = []
            for seed in (0, 1, 1):
                path = save_adapter(folder, seed)
                await llm.add_lora(LoRARequest("policy", 1, path, load_inplace=True))
                output = await ask(llm, "adapter", LoRARequest("policy", 1, path))
                gap = support.gap_to(merged(model, folder), output)
                results.append((output.num_cached_tokens, gap < support.ROUNDING))

            await ask(llm, "old")
            await llm.pause_generation(mode="keep", clear_cache=False)
            # The front end or the input thread hashes this one before the update.
            early = asyncio.create_task(ask(llm, "early"))
            await asyncio.sleep(0.3)
            new = {"weights_path": checkpoints.folder(NEW)}
            await llm.collective_rpc("reload_weights", kwargs=new)
            await llm.resume_generation()
            for output in (await early, await ask(llm, "late")):
                results.append((output.num_cached_tokens, checkpoints.is_answer_of(NEW, output)))
            return results

    return asyncio.run(update())


@pytest.mark.slow
def test_an_engine_in_its_own_process(cpu_host, tmp_path):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING | LORA, tmp_path
    results = cpu_host.run(update_a_server, *arguments, environment=FORKED)
    assert results == [(hit, True) for hit in (0, 0, 16, 0, 16)]


def transfer_around_an_update(model, options):
    checkpoints, results = Checkpoints(model), []
    with pair(model, options, PULL) as engines:
        for name in (OLD, NEW):
            for side in (engines.prefill, engines.decode):
                side.run(load, checkpoints.tensors(name))
            _, loaded, _ = decode(engines, name, PROMPT, engines.compute(name, PROMPT))
            output = engines.decode.run(output_of, name)
            results.append((loaded > 32, checkpoints.is_answer_of(name, output)))
        return results, engines.decode.run(Driver.ask, PROMPT)[1]


@pytest.mark.long
def test_prefill_and_decode_go_on_transferring(cpu_host):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING
    assert cpu_host.run(transfer_around_an_update, *arguments) == ([(True, True)] * 2, 32)


@pytest.mark.long
def test_the_ranks_of_an_external_launcher_agree(cpu_host, cpu_environment):
    options = cpu_host.engine_defaults | CACHING | EXTERNAL | {"skip_tokenizer_init": True}
    program = "tests.plugin.keys.torchrun_rank", cpu_host.model(OLD), json.dumps(options)
    environment = cpu_environment | {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_SIM_MULTI_NUMA": "1"}
    command = [*ISOLATED, sys.executable, "-m", *TORCHRUN, *program]
    _, printed = support.run_to_end(command, environment, cwd=ROOT)
    for rank in (0, 1):
        assert f"rank {rank} hits [0, 16, 0, 16, 16]" in printed, printed[-6000:]
