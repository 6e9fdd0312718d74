"""In a real engine, every new block is zero before its first use, and no other byte changes."""

import itertools
from unittest.mock import ANY

import pytest

from tests.engines import scenarios
from tests.engines.attention import VLLMS_ATTENTION
from tests.engines.mla import fill_cache_instead_of_attending
from tests.engines.releases import (
    ALIGNED_STATE,
    RELEASE,
    RUNNERS,
    needs_0_35,
    selecting,
    skip_unless_served,
)

OFF = {"KVSCRUB_MODE": "off"}
PREFIX = list(range(30, 71))
BATCHES = [[[7], [9, 10], PREFIX], [[*PREFIX[:37], 5, 6, 7]], [[*PREFIX, 1, 2, 3, 4, 5]]]
PROMPTS = list(itertools.chain(*BATCHES))
ONE_SHORT_PROMPT = [[[9, 10]]]
PLAIN_MODELS = ["dense", "sliding_window", "mamba2_only"]
HYBRIDS = ["mamba2_hybrid", "gdn_hybrid"]
COPIES_BLOCKS = RELEASE >= (0, 26)

every_runner = pytest.mark.parametrize("runner", RUNNERS)


def options_for(host, name, runner=None):
    skip_unless_served(name, runner)
    extra = {
        # Hits that end inside a block, for which vLLM copies that block.
        "mamba2_hybrid": {"enable_prefix_caching": True}
        | ({"prefix_match_unit": 8} if COPIES_BLOCKS else {})
        | ALIGNED_STATE,
        "gdn_hybrid": {"dtype": "float16", "gdn_prefill_backend": "triton"},
    }
    return host.engine_defaults | extra.get(name, {})


def assert_protected(seen):
    report = seen.report
    assert report.stale == set()
    assert report.damaged == set()
    assert report.cleared
    # 0.23 goes through its whole pool first, so there the poison stands in for earlier requests.
    if RELEASE > (0, 23):
        assert len(report.handed_out) > len(set(report.handed_out)), "no block was recycled"


@every_runner
class TestEveryKindOfCache:
    @pytest.mark.parametrize(
        "name", [*PLAIN_MODELS, *(pytest.param(name, marks=pytest.mark.hooks) for name in HYBRIDS)]
    )
    def test_with_kvscrub(self, host, name, runner):
        options, environment = options_for(host, name, runner), selecting(runner)
        environment |= VLLMS_ATTENTION if name in PLAIN_MODELS else {}
        seen = host.run(
            scenarios.observe, host.model(name), options, BATCHES, environment=environment
        )
        log = host.last_log

        assert_protected(seen)
        assert seen.runner == runner
        assert seen.answers == host.transformers_answers(name, PROMPTS)
        if name in ("dense", "sliding_window", "mamba2_hybrid"):
            assert seen.cached_tokens > 0
        if name == "mamba2_hybrid" and COPIES_BLOCKS:
            assert seen.report.copies > 0

        size, cleared = seen.status["bytes_per_block"], len(seen.report.handed_out)
        assert seen.status == {
            "rank": 0,
            "mode": "allocate",
            "protected": True,
            "limits": [],
            "untested": [],
            "backend": "cuda",
            "bytes_per_block": size,
            "blocks_cleared": cleared,
            "details": {"nan_search": ANY, "checksums": "on; they cover 2 of 2 layers"},
            "bytes_cleared": cleared * size,
            "cleared_by_cause": {
                "allocate": {"blocks": cleared, "bytes": cleared * size},
                "free": {"blocks": 0, "bytes": 0},
                "reset": {"blocks": 0, "bytes": 0},
                "nan": {"blocks": 0, "bytes": 0},
                "corrupt": {"blocks": 0, "bytes": 0},
                "forget": {"blocks": 0, "bytes": 0},
                "retention": {"blocks": 0, "bytes": 0},
            },
            "on_nan": "recover",
            "nan_requests": {"recovered": 0, "failed": 0, "aborted": 0, "cancelled": 0},
            "verify": "on",
            "verified_blocks": {"hit": ANY, "load": 0, "scrub": ANY, "finish": ANY},
            "corrupt_blocks": {"hit": 0, "load": 0, "scrub": 0, "finish": 0},
            "unverified_loads": 0,
            "pauses": [],
            "retention_seconds": None,
            "cached_blocks": ANY,
            "oldest_cached_seconds": ANY,
            "unsalted_requests": len(PROMPTS),
            "settings": ANY,
        }
        assert (log.count("kvscrub: "), log.count("kvscrub is")) == (1, 0)
        assert f"kvscrub: back end cuda, mode allocate, {size} bytes per block." in log

    @pytest.mark.parametrize("name", PLAIN_MODELS + HYBRIDS)
    def test_stock_hands_out_stale_bytes(self, cpu_host, name, runner):
        seen = cpu_host.run(
            scenarios.observe,
            cpu_host.model(name),
            options_for(cpu_host, name, runner),
            ONE_SHORT_PROMPT,
            environment=selecting(runner) | OFF,
        )
        assert seen.report.stale
        assert (seen.status["mode"], seen.status["protected"]) == ("off", False)


@pytest.mark.hooks
@every_runner
def test_a_drafters_layers(host, runner):
    drafter = {"method": "eagle", "model": host.model("eagle"), "num_speculative_tokens": 2}
    options = host.engine_defaults | {"speculative_config": drafter}
    if host.has_gpu:
        drafter["attention_backend"] = options["attention_backend"]
    seen = host.run(
        scenarios.observe, host.model("dense"), options, BATCHES, environment=selecting(runner)
    )
    assert_protected(seen)
    assert len(seen.report.layers) == 3
    assert seen.answers == host.transformers_answers("dense", PROMPTS)


def observe_mla(model, options):
    with pytest.MonkeyPatch.context() as patches:
        fill_cache_instead_of_attending(patches)
        return scenarios.observe(model, options, BATCHES)


@pytest.mark.hooks
@every_runner
def test_mla(cpu_host, runner):
    options = cpu_host.engine_defaults | {"load_format": "dummy", "enable_prefix_caching": False}
    options["num_gpu_blocks_override"] = 8
    seen = cpu_host.run(observe_mla, cpu_host.model("mla"), options, environment=selecting(runner))
    assert_protected(seen)
    latent_width, tokens, layers = 512 + 64, 16, 2
    assert seen.status["bytes_per_block"] == latent_width * tokens * layers * 4


def observe_split_blocks(model, options):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    with pytest.MonkeyPatch.context() as patches:
        only_16 = staticmethod(lambda *spec: [16])
        patches.setattr(TritonAttentionBackend, "get_supported_kernel_block_sizes", only_16)
        with scenarios.engine(model, options) as llm:
            (rows,) = llm.collective_rpc(lambda worker: len(worker.model_runner.kv_caches[0]))
            return rows, scenarios.observe_engine(llm, BATCHES)


@pytest.mark.hooks
@every_runner
def test_blocks_split_into_kernel_rows(cpu_host, runner):
    options = cpu_host.engine_defaults | {"block_size": 32}
    rows, seen = cpu_host.run(
        observe_split_blocks, cpu_host.model("dense"), options, environment=selecting(runner)
    )
    assert rows == 2 * options["num_gpu_blocks_override"]
    assert_protected(seen)
    assert seen.answers == cpu_host.transformers_answers("dense", PROMPTS)


def test_the_cpu_gets_the_torch_back_end_unasked(cpu_host):
    name = "mamba2_hybrid"
    seen = cpu_host.run(
        scenarios.observe,
        cpu_host.model(name),
        options_for(cpu_host, name),
        BATCHES,
        environment={"KVSCRUB_BACKEND": ""},
    )
    assert_protected(seen)
    assert seen.status["backend"] == "torch"
    assert seen.answers == cpu_host.transformers_answers(name, PROMPTS)


def observe_extensible_cache(model, options):
    with scenarios.engine(model, options) as llm:
        seen = scenarios.observe_engine(llm, BATCHES)
        (outcome,) = llm.collective_rpc(clear_around_the_last_committed_block)
        return seen, outcome


def clear_around_the_last_committed_block(worker):
    import torch

    runner = worker.model_runner
    cache = runner.extensible_kv_cache
    last = cache.num_committed_blocks - 1
    with torch.inference_mode():
        runner.kv_caches[-1][last].fill_(1)
    runner.kv_block_zeroer.zero_block_ids([last])
    with pytest.raises(ValueError, match="is outside"):
        runner.kv_block_zeroer.zero_block_ids([last + 1])
    return {
        "has unbacked tail": cache.capacity_blocks > cache.num_committed_blocks,
        "last block cleared": not runner.kv_caches[-1][last].any(),
    }


@needs_0_35
@pytest.mark.cuda
@pytest.mark.whole_gpu
@pytest.mark.parametrize("layout", ["LBNHC", "LHBNC"], ids=["rebound", "views-keep-the-tail"])
def test_the_extensible_cache(gpu_host, layout):
    options = gpu_host.engine_defaults | {"block_size": 32}
    del options["kv_cache_memory_bytes"], options["num_gpu_blocks_override"]
    seen, outcome = gpu_host.run(
        observe_extensible_cache,
        gpu_host.model("dense"),
        options,
        environment={"VLLM_KV_CACHE_LAYOUT": layout},
    )
    assert (seen.report.stale, seen.report.damaged) == (set(), set())
    assert seen.report.cleared
    assert seen.answers == gpu_host.transformers_answers("dense", PROMPTS)
    assert outcome == {"has unbacked tail": True, "last block cleared": True}


@pytest.mark.hooks
class TestGdnCarryOver:
    """Up to 0.30, GDN takes a one-token prompt for a decode, which reads its block's old state."""

    def answers_after_two_users(self, host, environment):
        batches = [[list(range(100, 110))], [[7]], [list(range(200, 210))], [[7]]]
        options = options_for(host, "gdn_hybrid") | {"num_gpu_blocks_override": 3}
        options |= {"enable_prefix_caching": False, "max_model_len": 16}
        model = host.model("gdn_hybrid")
        seen = host.run(scenarios.observe, model, options, batches, False, environment=environment)
        return seen.answers[1::2]

    @pytest.mark.skipif(RELEASE > (0, 30), reason="later releases treat the prompt as a prefill")
    def test_on_stock_the_answer_depends_on_the_previous_user(self, cpu_host):
        first, second = self.answers_after_two_users(cpu_host, OFF)
        (right,) = cpu_host.transformers_answers("gdn_hybrid", [[7]])
        assert len({tuple(first), tuple(second), tuple(right)}) == 3

    def test_with_kvscrub_it_is_right_after_both(self, cpu_host):
        right = cpu_host.transformers_answers("gdn_hybrid", [[7]])
        assert self.answers_after_two_users(cpu_host, {}) == right * 2
