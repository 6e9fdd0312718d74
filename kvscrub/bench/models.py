"""The shapes of two dense models and a Mamba2 hybrid, for vLLM to fill with random weights."""

import os
from pathlib import Path
from typing import Any

import transformers

from kvscrub.harness.job import Job
from kvscrub.harness.tiny_model import mamba2_hybrid_config, overrides_for

_TINY_WIDTH = 64
_CONTEXT = 4096


def llama_8b_config(tiny: bool) -> Any:
    """The shape of Llama 3 8B."""
    if tiny:
        return dense_config(tiny)
    return transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        num_hidden_layers=32,
        vocab_size=128_256,
        max_position_embeddings=_CONTEXT,
        hidden_size=4096,
        intermediate_size=14_336,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=False,
    )


def dense_config(tiny: bool) -> Any:
    width = _TINY_WIDTH if tiny else 2048
    return transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=2 if tiny else 16,
        vocab_size=1024 if tiny else 32_768,
        max_position_embeddings=_CONTEXT,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_key_value_heads=1 if tiny else 8,
        tie_word_embeddings=True,
    )


def hybrid_config(tiny: bool) -> Any:
    config = mamba2_hybrid_config(_TINY_WIDTH) if tiny else _large_hybrid_config()
    config.architectures = ["GraniteMoeHybridForCausalLM"]
    return config


def _large_hybrid_config() -> Any:
    return transformers.GraniteMoeHybridConfig(
        layer_types=(["mamba"] * 6 + ["attention"]) * 4,
        num_hidden_layers=28,
        vocab_size=32_768,
        max_position_embeddings=_CONTEXT,
        hidden_size=1536,
        intermediate_size=4096,
        shared_intermediate_size=4096,
        num_local_experts=0,
        num_experts_per_tok=0,
        num_attention_heads=12,
        num_key_value_heads=4,
        position_embedding_type="nope",
        mamba_expand=2,
        mamba_n_heads=48,
        mamba_d_head=64,
        mamba_d_state=128,
        mamba_n_groups=1,
        tie_word_embeddings=True,
    )


CONFIGS = {"8b": llama_8b_config, "1b": dense_config, "hybrid": hybrid_config}


def describe_model(shape: str, parent: Path, job: Job) -> dict[str, Any]:
    """Write the model's config, and return its engine options. The interpreter gets a tiny one."""
    folder = parent / shape
    # vLLM keys compiled code by the model's path, which is temporary, so keep that code with it.
    os.environ["VLLM_CACHE_ROOT"] = str(parent / "compiled")
    config = CONFIGS[shape](job["interpreted"])
    config.save_pretrained(folder)
    options = {"model": str(folder), "load_format": "dummy", "hf_overrides": overrides_for(config)}
    return options if job["interpreted"] else options | {"max_num_seqs": 256}
