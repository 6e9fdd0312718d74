"""A Mamba2 hybrid under real CUDA graphs, beside stock engines with and without them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.conftest import SMALL_GPU_ENGINE
from tests.engines import scenarios
from tests.engines.host import Host
from tests.engines.releases import ALIGNED_STATE, FULL_GRAPHS, RUNNERS, has_graph_fault, selecting
from tests.engines.scenarios import answers_of, generate_staggered, random_prompt

pytestmark = pytest.mark.cuda
every_runner = pytest.mark.parametrize("runner", RUNNERS)

OPTIONS = SMALL_GPU_ENGINE | {
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 256 << 20,
    "num_gpu_blocks_override": 96,
    "enable_prefix_caching": False,
}
ENGINES = {
    "kvscrub": ("allocate", FULL_GRAPHS),
    "stock": ("off", FULL_GRAPHS),
    "eager": ("off", {}),
}
DRAFTS = 2
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": DRAFTS,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
# With so few tokens to choose from, n-grams recur, and many drafts are accepted.
FEW_TOKENS = [11, 12, 13]


def together(llm, prompts, tokens=8, **options):
    return generate_staggered(llm, [(0, prompt, tokens) for prompt in prompts], **options)


def answers_after_two_histories(llm, prompts, **options):
    def answer(prompt, seed):
        together(llm, [random_prompt(seed + at, 20) for at in range(6)], **options)
        return answers_of(together(llm, [prompt], **options))[0]

    return [(answer(prompt, 100), answer(prompt, 200)) for prompt in prompts]


def count_replays(work):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
        work()
    return len(replays)


def plain_workload(llm):
    # Each of these that ends moves the others up a row, while one-token prompts keep coming.
    decoders = [(0, random_prompt(at, 12), 4 + 3 * at) for at in range(6)]
    prompts = [(step, [100 + step], 2) for step in range(2, 20)]
    return {
        "replays": count_replays(lambda: together(llm, [random_prompt(0, 12)], tokens=50)),
        "alone": answers_after_two_histories(llm, [[50 + at] for at in range(8)]),
        "beside": answers_of(generate_staggered(llm, decoders + prompts))[: len(decoders)],
    }


def speculative_workload(llm):
    engine, outputs = llm.llm_engine, []
    step = engine.step

    def step_and_note():
        outputs.extend(of_this_step := step())
        return of_this_step

    engine.step = step_and_note
    prompts = [random_prompt(at, 10 + at) for at in range(4)]
    ordinary = answers_of(together(llm, prompts, tokens=60, allowed_token_ids=FEW_TOKENS))
    return {
        "ordinary": ordinary,
        "accepted": sum(map(len, ordinary)) - len(outputs),
        "alone": answers_after_two_histories(
            llm,
            [random_prompt(at, 1 + DRAFTS) for at in range(4)],
            tokens=24,
            allowed_token_ids=FEW_TOKENS,
        ),
    }


def caching_workload(llm):
    first, second = random_prompt(1, 460), random_prompt(2, 460)
    prompts = [first[:300], second[:300], first[:300], first, second[:330], first[:440] + [5] * 9]
    outputs = [together(llm, [prompt])[0] for prompt in prompts]
    return {"answers": answers_of(outputs), "hits": [out.num_cached_tokens for out in outputs]}


def run_workload(model, options, workload):
    with scenarios.engine(model, options) as llm:
        return workload(llm)


@pytest.fixture
def side_by_side(gpu_host, engine_environment, tmp_path_factory):
    """Runs a workload on several engines at once, since start-up is nearly all of the time."""
    model = gpu_host.model("wide_mamba2_hybrid")

    def side_by_side(workload, runner, names=tuple(ENGINES), **options):
        def run(name, folder):
            mode, graphs = ENGINES[name]
            environment = engine_environment | selecting(runner) | {"KVSCRUB_MODE": mode}
            environment["VLLM_CACHE_ROOT"] = str(folder)
            with Host.running(environment, folder, {}) as host:
                return host.run(run_workload, model, OPTIONS | graphs | options, workload)

        with ThreadPoolExecutor(len(names)) as threads:
            results = list(threads.map(run, names, [tmp_path_factory.mktemp(n) for n in names]))
        print(dict(zip(names, results, strict=True)))
        return results

    return side_by_side


def count_dependent(pairs):
    return sum(first != second for first, second in pairs)


@every_runner
def test_one_token_prompts_and_the_requests_beside_them(side_by_side, runner):
    kvscrub, stock, eager = side_by_side(plain_workload, runner)

    assert count_dependent(stock["alone"]) == (8 if has_graph_fault(runner) else 0)
    assert count_dependent(kvscrub["alone"]) == 0
    assert kvscrub["alone"] == eager["alone"]

    assert (stock["beside"] != eager["beside"]) == has_graph_fault(runner)
    assert kvscrub["beside"] == eager["beside"]
    # With V2, the check for NaN can replay a graph of its own in each of the 50 steps.
    assert stock["replays"] >= 49
    assert kvscrub["replays"] - stock["replays"] in (0, 50)


def test_speculation(side_by_side):
    runner = RUNNERS[0]
    kvscrub, stock, eager = side_by_side(speculative_workload, runner, speculative_config=NGRAM)

    assert kvscrub["ordinary"] == stock["ordinary"]
    assert kvscrub["accepted"] == stock["accepted"] > 0
    assert bool(count_dependent(stock["alone"])) == has_graph_fault(runner)
    assert kvscrub["alone"] == eager["alone"]


def test_prefix_caching(side_by_side):
    options = {"enable_prefix_caching": True} | ALIGNED_STATE
    kvscrub, stock = side_by_side(caching_workload, RUNNERS[0], ("kvscrub", "stock"), **options)
    assert kvscrub == stock
    assert sum(map(bool, stock["hits"])) >= 3
