"""An adapter gets other weights under the same name and path, with no call of kvscrub."""

import shutil

import pytest

from tests.engines import scenarios
from tests.engines.adapters import LORA, merged, save_adapter
from tests.engines.releases import RELEASE
from tests.engines.weights import KEEP
from tests.examples import support
from tests.examples.support import ROUNDING

PROMPT = scenarios.random_prompt(1, 18)
OPTIONS = LORA | {"enable_prefix_caching": True, "num_gpu_blocks_override": 40}

pytestmark = pytest.mark.skipif(RELEASE < (0, 26), reason="its LoRA needs pinned memory")


class Adapters:
    """vLLM keeps one adapter loaded, so a request for `other` evicts `policy`."""

    def __init__(self, llm, model, scratch):
        from vllm.lora.request import LoRARequest

        self.llm, self.model, self.folder = llm, model, scratch / "policy"
        self.policy = LoRARequest("policy", 1, save_adapter(self.folder, seed=0))
        self.in_place = LoRARequest("policy", 1, str(self.folder), load_inplace=True)
        self.other = LoRARequest("other", 2, save_adapter(scratch / "other", seed=99))

    def ask(self, adapter):
        return self.llm.generate(
            {"prompt_token_ids": PROMPT},
            scenarios.greedy(1, logprobs=0),
            lora_request=adapter,
            use_tqdm=False,
        )[0]

    def hit_and_whether_right(self):
        output = self.ask(self.policy)
        gap = support.gap_to(merged(self.model, self.folder), output)
        return output.num_cached_tokens, gap < ROUNDING


def in_place(adapters):
    adapters.llm.llm_engine.add_lora(adapters.in_place)


def after_an_unload(adapters):
    adapters.llm.llm_engine.remove_lora(1)


def after_an_eviction(adapters):
    assert adapters.ask(adapters.other).num_cached_tokens == 16


def in_the_worker(adapters):
    adapters.llm.llm_engine.model_executor.driver_worker.add_lora(adapters.in_place)


WAYS = [in_place, after_an_unload, after_an_eviction, in_the_worker]


def reload_in_each_way(model, options, scratch, ways):
    with support.engine(model, options) as llm:
        adapters, results = Adapters(llm, model, scratch), {}
        for adapter in (None, adapters.other, adapters.policy):
            adapters.ask(adapter)
        for seed, way in enumerate(ways, 1):
            save_adapter(adapters.folder, seed)
            way(adapters)
            results[way.__name__] = [adapters.hit_and_whether_right() for _ in range(2)]
        if len(ways) > 1:
            in_place(adapters)
            results["the same again"] = adapters.hit_and_whether_right()
            # A loaded adapter needs no files.
            shutil.rmtree(adapters.folder)
            kept = adapters.policy, None, adapters.other
            results["others"] = [adapters.ask(one).num_cached_tokens for one in kept]
        return results


def test_only_the_reloaded_adapter_loses_its_hits(cpu_host, tmp_path):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | OPTIONS, tmp_path
    assert cpu_host.run(reload_in_each_way, *arguments, WAYS) == {
        **{way.__name__: [(0, True), (16, True)] for way in WAYS},
        "the same again": (16, True),
        "others": [16, 16, 16],
    }


@pytest.mark.slow
def test_keep_gives_vllms_behaviour(cpu_host, tmp_path):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | OPTIONS, tmp_path
    results = cpu_host.run(reload_in_each_way, *arguments, [in_place], environment=KEEP)
    assert results == {"in_place": [(16, False)] * 2}


def overwrite_without_a_reload(model, options, scratch):
    with support.engine(model, options) as llm:
        adapters = Adapters(llm, model, scratch)
        adapters.ask(adapters.policy)
        save_adapter(adapters.folder, seed=1)
        # This one still runs with the old weights, and must not cache under the new ones' key.
        results = [adapters.hit_and_whether_right()]
        in_place(adapters)
        return [*results, adapters.hit_and_whether_right()]


@pytest.mark.slow
def test_newer_files_do_not_lend_their_key_to_the_loaded_adapter(cpu_host, tmp_path):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | OPTIONS, tmp_path
    assert cpu_host.run(overwrite_without_a_reload, *arguments) == [(0, False), (0, True)]
