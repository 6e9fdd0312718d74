"""One run through the settings, a NaN, a forget and a reset, on an engine with two workers."""

import kvscrub
from tests.engines import nans, scenarios
from tests.engines.inspector import Inspector
from tests.public_keys import EMPTY_AUDIT

SETTINGS = {"KVSCRUB_MODE": "free", "KVSCRUB_ON_NAN": "recover"}
PROMPT, SALT = scenarios.random_prompt(1, 18), "a tenant"
WORKER_EXTENSION = f"{__name__}.WorkerExtension"


class WorkerExtension(Inspector, nans.Damager):
    def damage_the_last_shard(self):
        layers = self.model_runner.compilation_config.static_forward_context
        num_blocks = self.model_runner.kv_cache_config.num_blocks
        if self.rank == self.parallel_config.world_size - 1:
            layer = layers[self.layers_with_a_cache()[0]]
            nans.damage(layer, list(range(1, num_blocks)), num_blocks)


class AsyncCalls:
    def __init__(self, llm):
        self._llm, self._requests = llm, 0

    async def kvscrub(self, name, *args, **kwargs):
        return await getattr(kvscrub, f"{name}_async")(self._llm, *args, **kwargs)

    async def workers(self, method):
        return await self._llm.collective_rpc(method)

    async def generate(self):
        """Send the prompt to every engine. Returns each one's tokens, and its hit's length."""
        answers = []
        for rank in self._llm.engine_core.engine_ranks_managed:
            self._requests += 1
            request = scenarios.salted(PROMPT, SALT), scenarios.greedy(), str(self._requests)
            outputs = [one async for one in self._llm.generate(*request, data_parallel_rank=rank)]
            answers.append((list(outputs[-1].outputs[0].token_ids), outputs[-1].num_cached_tokens))
        return answers


class SyncCalls:
    def __init__(self, llm):
        self._llm = llm

    async def kvscrub(self, name, *args, **kwargs):
        return getattr(kvscrub, name)(self._llm, *args, **kwargs)

    async def workers(self, method):
        return self._llm.collective_rpc(method)

    async def generate(self):
        (output,) = scenarios.generate(self._llm, [PROMPT], SALT)
        return [(list(output.outputs[0].token_ids), output.num_cached_tokens)]


async def reach_every_worker(calls, ranks):
    async def of_workers(key):
        return [worker[key] for worker in await calls.kvscrub("status")]

    async def has_each_cleared(cause):
        return all(counts[cause]["blocks"] for counts in await of_workers("cleared_by_cause"))

    assert await of_workers("rank") == ranks
    for key, value in {"protected": True, "mode": "free", "on_nan": "recover"}.items():
        assert await of_workers(key) == [value] * len(ranks)

    uncached = await calls.generate()
    cached = [(tokens, 16) for tokens, _ in uncached]
    assert await calls.generate() == cached

    # The `cuda` back end also finds a NaN that attention hides, on the one rank that has it.
    for events in (1, 2) if "cuda" in await of_workers("backend") else (1,):
        await calls.workers("damage_the_last_shard")
        assert [tokens for tokens, _ in await calls.generate()] == [tokens for tokens, _ in cached]
        assert await calls.generate() == cached
        recovered = [counts["recovered"] for counts in await of_workers("nan_requests")]
        assert recovered == [events] * len(ranks)
        await calls.workers("hide_nans")
    assert await has_each_cleared("nan")

    assert (await calls.kvscrub("forget", SALT))["blocks"]
    assert await has_each_cleared("forget")
    assert await calls.kvscrub("audit", cache_salt=SALT) == EMPTY_AUDIT
    assert await calls.generate() == uncached

    await calls.workers("poison_cache")
    await calls.kvscrub("reset")
    assert await calls.kvscrub("audit") == EMPTY_AUDIT
    assert await calls.generate() == uncached
