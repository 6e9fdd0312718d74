"""A trainer updates a server through vLLM's routes, while nothing tells kvscrub."""

import asyncio

import pytest
import torch

from tests.engines import scenarios
from tests.engines.api import client_of
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE
from tests.engines.weights import KEEP, NEW, OLD, Checkpoints
from tests.plugin.keys.test_updates import CACHING, PROMPT


def publish(tensors, folder):
    from vllm.distributed.weight_transfer import sparse_disk_engine as disk

    patches = [
        disk.SparseWeightPatch(
            name=name,
            indices=torch.arange(tensor.numel()),
            values=tensor.flatten(),
            full_shape=tuple(tensor.shape),
        )
        for name, tensor in tensors
    ]
    disk.save_sparse_patches(patches, folder, 1)


def update_through_routes(model, options, folder):
    checkpoints = Checkpoints(model)
    publish(checkpoints.tensors(NEW), folder)

    async def update(llm, client):
        async def post(path, **body):
            await client.post(str(client.base_url.join(path)), body=body, cast_to=str)

        async def ask(weights):
            prompt, sampling = scenarios.salted(PROMPT[:18], None), scenarios.greedy(1, logprobs=0)
            *_, output = [one async for one in llm.generate(prompt, sampling, weights)]
            return output.num_cached_tokens, checkpoints.is_answer_of(weights, output)

        await ask(OLD)
        await post("/init_weight_transfer_engine", init_info={"patch_dir": str(folder)})
        unchanged = await ask(OLD)
        await post("/start_weight_update")
        await post("/update_weights", update_info={"version": 1})
        await post("/finish_weight_update")
        return unchanged, await ask(NEW), await ask(NEW)

    async def serve():
        with scenarios.async_engine(model, options) as llm:
            async with client_of(llm) as client:
                return await update(llm, client)

    return asyncio.run(serve())


@pytest.mark.slow
@pytest.mark.skipif(RELEASE < (0, 36), reason="no earlier backend runs on a CPU")
@pytest.mark.parametrize(
    ("setting", "after"),
    [
        ({}, ((0, True), (16, True))),
        pytest.param(KEEP, ((16, False), (16, False)), marks=pytest.mark.long),
    ],
)
def test_the_weight_transfer_routes(cpu_host, tmp_path, setting, after):
    options = cpu_host.engine_defaults | CACHING
    options["weight_transfer_config"] = {"backend": "sparse_disk"}
    environment = FORKED | {"VLLM_SERVER_DEV_MODE": "1"} | setting
    arguments = update_through_routes, cpu_host.model(OLD), options, tmp_path
    assert cpu_host.run(*arguments, environment=environment) == ((16, True), *after)
