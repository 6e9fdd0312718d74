"""Random two-layer hybrids, one recurrent layer and one of attention, made without a download."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations import hub_kernels

from kvscrub.plugin.patching import replaced

_OLDER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def mamba2_hybrid_config(width: int) -> Any:
    return transformers.GraniteMoeHybridConfig(
        layer_types=["mamba", "attention"],
        num_hidden_layers=2,
        # With fewer, vLLM's sampler answers NaN with a token past the end, and the GPU faults.
        vocab_size=1024,
        max_position_embeddings=512,
        hidden_size=width,
        intermediate_size=width,
        shared_intermediate_size=width,
        num_local_experts=0,
        num_experts_per_tok=0,
        num_attention_heads=width // 32,
        num_key_value_heads=width // 64,
        attention_multiplier=32**-0.5,
        position_embedding_type="nope",
        mamba_expand=1,
        mamba_n_heads=width // 32,
        mamba_d_head=32,
        mamba_d_state=width // 4,
        mamba_n_groups=1,
        mamba_chunk_size=32,
        tie_word_embeddings=False,
        # Far above the usual, so that answers depend on the context.
        initializer_range=1.2 * width**-0.5,
    )


def gdn_hybrid_config(width: int) -> Any:
    """The head sizes are Qwen3.5's, since compiled GDN kernels take few others."""
    return transformers.Qwen3NextConfig(
        layer_types=["linear_attention", "full_attention"],
        num_hidden_layers=2,
        vocab_size=1024,
        max_position_embeddings=2048,
        hidden_size=width,
        intermediate_size=width,
        moe_intermediate_size=width,
        shared_expert_intermediate_size=width,
        num_experts=4,
        num_experts_per_tok=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=256,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=False,
        initializer_range=1.2 * width**-0.5,
    )


HYBRID_CONFIGS = {"Mamba2": mamba2_hybrid_config, "GDN": gdn_hybrid_config}


def overrides_for(config: Any) -> dict[str, object]:
    """From 5.13 Transformers renames Granite's layer types, which vLLM knows only from 0.26."""
    if config.model_type != "granitemoehybrid":
        return {}
    from vllm.model_executor.models.granitemoehybrid import ALL_DECODER_LAYER_TYPES

    is_known = set(config.layer_types) <= ALL_DECODER_LAYER_TYPES.keys()
    older = [_OLDER_LAYER_TYPES.get(kind, kind) for kind in config.layer_types]
    return {} if is_known else {"layer_types": older}


def save_random_model(config: Any, folder: Path) -> Any:
    """Write the same checkpoint on every call, and return the Transformers model."""
    torch.manual_seed(0)
    # Else some versions' Mamba layers go to the network for their kernels.
    with replaced(hub_kernels, "_kernels_available", False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # State must fade slowly for anything left in it to show in an answer.
    slow_decay = {"A_log": -2.0, "dt_bias": -1.0}
    for name, parameter in model.named_parameters():
        if (value := slow_decay.get(name.rpartition(".")[2])) is not None:
            parameter.data.fill_(value)
    model.save_pretrained(folder)
    return model.eval()
