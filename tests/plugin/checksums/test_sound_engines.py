"""A sound engine finds no corrupt block, whatever its cache is and whatever is done to it.

Every other test shows that too, because a `Host` fails a call that logs one.
"""

import time
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import kvscrub
from tests.engines import scenarios
from tests.engines.corruption import NO_BACKGROUND, CheckedEngine
from tests.engines.driver import driving
from tests.engines.nan_engine import expect, options_for
from tests.engines.releases import FULL_GRAPHS, RELEASE, needs_0_35

IN_EVERY_STEP = {"KVSCRUB_SCRUB_PERIOD": "0.05s"}
EAGLE = {"method": "eagle", "num_speculative_tokens": 2}
long_on_the_cpu = pytest.mark.parametrize(
    "host",
    [pytest.param("cpu", marks=pytest.mark.long), pytest.param("gpu", marks=pytest.mark.cuda)],
    indirect=True,
)


def converse(model, options):
    """Answers cross the ends of blocks, and each prompt goes on from an earlier answer."""
    with driving(model, options, watched=False) as driver:
        engine, hits = CheckedEngine(driver), 0
        size = engine.block_size
        prompts = [scenarios.random_prompt(seed, size * seed - 2) for seed in (1, 2)]
        for turn in range(2 + 2 * torch.cuda.is_available()):
            names = engine.ask(*prompts, prompts[-1][: size + 9], tokens=5)
            hits += sum(map(engine.cached_tokens, names))
            answered = zip(prompts, names, strict=False)
            prompts = [[*prompt, *driver.tokens(name), 20 + turn] for prompt, name in answered]
        # The background check goes by the clock, and a GPU can end before its first round.
        deadline = time.monotonic() + 10
        while not driver.status["verified_blocks"]["scrub"] and time.monotonic() < deadline:
            engine.ask(prompts[0][:2], tokens=2)
        return hits, kvscrub.audit(driver.llm), driver.status


def check_conversation(host, model, options, layers):
    if options.get("speculative_config", {}).get("method") != "ngram":
        options = options | {"async_scheduling": True}
    if host.has_gpu:
        options = options | FULL_GRAPHS | {"max_cudagraph_capture_size": 16}
    hits, audit, status = host.run(converse, model, options, environment=IN_EVERY_STEP)
    assert status["details"]["checksums"] == f"on; they cover {layers} layers"
    assert (audit["corrupt"], any(status["corrupt_blocks"].values())) == ([], False)
    assert min(hits, audit["verified_blocks"]) > 0
    assert [w for w in ("hit", "scrub", "finish") if not status["verified_blocks"][w]] == []


@needs_0_35
@long_on_the_cpu
def test_a_hybrid_with_block_copies_and_prefill_checkpoints(host):
    options = options_for(host, "mamba2_hybrid", prefix_match_unit=8)
    check_conversation(host, host.model("mamba2_hybrid"), options, "2 of 2")


@needs_0_35
@long_on_the_cpu
def test_mamba2_with_eagle(host):
    drafter = EAGLE | {"model": host.model("narrow_eagle")}
    options = options_for(host, "mamba2_hybrid", speculative_config=drafter, max_model_len=512)
    check_conversation(host, host.model("mamba2_hybrid"), options, "2 of 3")


@needs_0_35
@long_on_the_cpu
def test_gdn_with_ngram_drafts(host):
    """With heads that compile, a block has several hundred tokens."""
    options = options_for(host, "gdn_hybrid", dtype="float16", gdn_prefill_backend="triton") | {
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
        "hf_overrides": {"max_position_embeddings": 2048},
        "max_model_len": 2048,
        "max_num_batched_tokens": 2048,
    }
    check_conversation(host, host.model("gdn_hybrid"), options, "2 of 2")


def save_mimo(parent):
    """Its checkpoint has an MTP layer, whose cache is in the group of the other layers."""
    folder = Path(parent, "mimo")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024}
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(**sizes | shape, architectures=["MiMoForCausalLM"])
    config.num_nextn_predict_layers = 1
    config.save_pretrained(folder)
    return str(folder)


@needs_0_35
@pytest.mark.slow
def test_mtp(host):
    drafter = {"method": "mtp", "num_speculative_tokens": 1}
    options = options_for(host, "dense", speculative_config=drafter, load_format="dummy")
    check_conversation(host, save_mimo(host.models), options, "2 of 3")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "backend", "cache"),
    [
        ("wide_dense", None, "auto"),
        ("wide_mla", None, "auto"),
        ("wide_dense", "TRITON_ATTN", "fp8"),
    ],
)
def test_vllms_default_attention_and_an_fp8_cache(gpu_host, name, backend, cache):
    changes = {"attention_backend": backend, "dtype": "bfloat16", "kv_cache_dtype": cache}
    options = options_for(gpu_host, name, **changes, block_size=64, max_model_len=512)
    check_conversation(gpu_host, gpu_host.model(name), options, "2 of 2")


def lose_the_cache_behind_a_request(model, options):
    """In the last two cases, only the workers' answers can say that the bytes are gone."""
    with driving(model, options, watched=False) as driver:
        engine = CheckedEngine(driver)
        layer = driver.layers[engine.attention]

        def sleep_and_wake():
            driver.llm.collective_rpc("sleep")
            driver.llm.collective_rpc("wake_up")

        def bind_new_tensors():
            layer.kv_cache = torch.zeros_like(layer.kv_cache)

        def reset():
            kvscrub.reset(driver.llm)

        for lose in (sleep_and_wake, reset, driver.worker.clear_kv_cache, bind_new_tensors):
            name = engine.start(engine.prefix, 5)
            lose()
            engine.finish()
            expect(engine.ending(name)[0], "length", f"the ending after {lose}")
            with engine.counting("verified_blocks", hit=2):
                kvscrub.reset(driver.llm)
                engine.ask(engine.prefix, tokens=1)
                engine.ask(engine.prefix, tokens=1)


def test_sleep_reset_and_new_tensors(cpu_host):
    options = options_for(cpu_host, "dense", worker_cls="tests.engines.sleeper.SleepingWorker")
    arguments = cpu_host.model("dense"), options
    cpu_host.run(lose_the_cache_behind_a_request, *arguments, environment=NO_BACKGROUND)


def stream_input(model, options, is_damaged):
    """A turn's stop token would be the last of a block, and the next turn writes over it."""
    from vllm.v1.request import Request

    with driving(model, options, watched=False) as driver:
        engine, core, endings = CheckedEngine(driver), driver.core, []
        prompt = scenarios.random_prompt(1, 2 * engine.block_size - 1)
        first = driver.tokens(*engine.ask(prompt, tokens=1))

        def take_turn(prompt, after_first_token=lambda: None, **options):
            sampling, hasher = scenarios.greedy(4, **options), core.request_block_hasher
            core.add_request(
                Request("session", prompt, sampling, None, block_hasher=hasher, resumable=True)
            )
            for step in range(8):
                if step == 2:
                    after_first_token()
                outputs, has_run = core.step_fn()
                core.post_step(has_run)
                for each in (outputs or {}).values():
                    endings.extend(str(one.finish_reason) for one in each.outputs if one.finished)

        def damage():
            engine.flip_bit(driver.blocks_of("session", engine.attention)[1])

        take_turn(prompt, stop_token_ids=first)
        take_turn([14, 15])
        take_turn([16], damage if is_damaged else lambda: None)
        core.abort_requests(["session"])
        return endings


@pytest.mark.hooks
@pytest.mark.parametrize("is_damaged", [False, True])
def test_streamed_input(cpu_host, is_damaged):
    options = options_for(cpu_host, "dense", async_scheduling=RELEASE >= (0, 26))
    environment = NO_BACKGROUND | ({"KVSCRUB_VERIFY": ""} if is_damaged else {})
    arguments = cpu_host.model("dense"), options, is_damaged
    endings = cpu_host.run(stream_input, *arguments, environment=environment)
    assert endings == ["stop", "length", "error" if is_damaged else "length"]


def save_whisper(parent):
    """A second of sound fills 50 positions of the cross-attention cache."""
    folder = Path(parent, "whisper")
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|notimestamps|>"]
    vocabulary = {text: token for token, text in enumerate([*special, *map(str, range(1020))])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], pad_token=special[0])
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    transformers.WhisperConfig(
        **{
            f"{part}_{name}": size
            for part in ("encoder", "decoder")
            for name, size in sizes.items()
        },
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        architectures=["WhisperForConditionalGeneration"],
        vocab_size=1024,
        d_model=64,
        max_source_positions=50,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    ).save_pretrained(folder)
    return str(folder)


def transcribe_twice(model, options):
    """The second request's cross-attention blocks are damaged while it decodes."""
    with driving(model, options, watched=False) as driver:
        engine, endings = CheckedEngine(driver), []
        sound = {"audio": (torch.arange(16_000).sin().numpy(), 16_000)}
        prompt = {
            "encoder_prompt": {"prompt": "", "multi_modal_data": sound},
            "decoder_prompt": {"prompt_token_ids": [1, *range(10, 23)]},
        }
        layer = driver.layer_named("encoder_attn")
        for name in ("sound", "damaged"):
            driver.llm.llm_engine.add_request(name, prompt, scenarios.greedy(5))
            driver.step_until(partial(driver.tokens, name))
            if name == "damaged":
                engine.flip_bit(driver.blocks_of(name, layer)[-1], layer)
            engine.finish()
            endings.append(engine.ending(name)[0])
        return endings, driver.status


@needs_0_35
@pytest.mark.slow
def test_cross_attention(cpu_host):
    changes = {"skip_tokenizer_init": False, "load_format": "dummy", "enable_prefix_caching": False}
    arguments = save_whisper(cpu_host.models), options_for(cpu_host, "dense", **changes)
    environment = NO_BACKGROUND | {"KVSCRUB_VERIFY": ""}
    endings, status = cpu_host.run(transcribe_twice, *arguments, environment=environment)
    assert (endings, sum(status["corrupt_blocks"].values())) == (["length", "error"], 1)
    assert status["details"]["checksums"].endswith("they cover 2 of 2 layers")
