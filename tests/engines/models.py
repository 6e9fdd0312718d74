"""Tiny random checkpoints, one for each kind of cache."""

import functools
import os
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from kvscrub.harness.tiny_model import mamba2_hybrid_config, save_random_model

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_TIE = 0.001
COMMON = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

# Head sizes and counts that FlashAttention 3 takes.
WIDE = COMMON | {
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "initializer_range": 0.04,
}

CONFIGS = {
    "dense": lambda: transformers.LlamaConfig(**COMMON | {"num_key_value_heads": 2}),
    "retrained_dense": lambda: transformers.LlamaConfig(
        **COMMON | {"num_key_value_heads": 2, "initializer_range": 0.3}
    ),
    "eight_layers": lambda: transformers.LlamaConfig(**COMMON | {"num_hidden_layers": 8}),
    "eagle": lambda: transformers.LlamaConfig(
        **COMMON | {"num_key_value_heads": 2, "num_hidden_layers": 1}
    ),
    # With the hybrids' one KV head.
    "narrow_eagle": lambda: transformers.LlamaConfig(**COMMON | {"num_hidden_layers": 1}),
    "sliding_window": lambda: transformers.Olmo3Config(
        **COMMON, sliding_window=16, layer_types=["sliding_attention", "full_attention"]
    ),
    # Its cache groups have two layers, one layer and two layers.
    "uneven_windows": lambda: transformers.Olmo3Config(
        **COMMON | {"num_hidden_layers": 5, "num_key_value_heads": 2},
        sliding_window=16,
        layer_types=["sliding_attention"] * 3 + ["full_attention"] * 2,
    ),
    # Llama's class takes a window for some layers, and unlike Olmo's a drafter.
    "windowed": lambda: transformers.LlamaConfig(
        **COMMON, sliding_window=20, layer_types=["sliding_attention", "full_attention"]
    ),
    "mla": lambda: transformers.DeepseekV3Config(
        **COMMON | {"num_key_value_heads": 2}, first_k_dense_replace=2, q_lora_rank=None
    ),
    "mixture_of_experts": lambda: transformers.Qwen3MoeConfig(
        **COMMON, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    ),
    # FlashAttention 3 loads whole pages only if a KV head's queries fill more than one tile.
    "wide_dense": lambda: transformers.LlamaConfig(**WIDE | {"num_key_value_heads": 2}),
    "wide_mla": lambda: transformers.DeepseekV3Config(
        **WIDE, first_k_dense_replace=2, q_lora_rank=None
    ),
    "mamba2_hybrid": lambda: mamba2_hybrid_config(64),
    "doubled_mamba2_hybrid": lambda: _doubled_mamba2_hybrid_config(),
    "attention_then_mamba2": lambda: _attention_then_mamba2_config(),
    "wide_mamba2_hybrid": lambda: mamba2_hybrid_config(512),
    "mamba2_only": lambda: transformers.Mamba2Config(
        vocab_size=1024,
        hidden_size=64,
        num_hidden_layers=2,
        expand=1,
        num_heads=2,
        head_dim=32,
        state_size=16,
        n_groups=1,
        chunk_size=32,
        initializer_range=0.15,
    ),
    "gdn_hybrid": lambda: _gdn_hybrid_config(32 if INTERPRETED else 128),
}


def _doubled_mamba2_hybrid_config():
    """Two KV heads and two layers in each group, so that their places among the axes matter."""
    config = mamba2_hybrid_config(128)
    config.layer_types, config.num_hidden_layers = config.layer_types * 2, 4
    return config


def _attention_then_mamba2_config():
    """In this order, the recurrent state depends on what attention has read."""
    config = mamba2_hybrid_config(64)
    config.layer_types = config.layer_types[::-1]
    return config


def _gdn_hybrid_config(head_size):
    """Compiled, vLLM's GDN kernels fault on small heads. Interpreted, large ones are slow."""
    return transformers.OlmoHybridConfig(
        **COMMON,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        linear_key_head_dim=head_size,
        linear_value_head_dim=head_size,
        linear_allow_neg_eigval=False,
    )


@functools.cache
def build(name, parent):
    """Returns the checkpoint's folder, and the Transformers model in it."""
    folder = Path(parent, name)
    if name == "encoder":
        model = transformers.BertModel(transformers.BertConfig(**COMMON))
        model.save_pretrained(folder)
        # vLLM's pooling front end insists on a tokenizer.
        (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    else:
        model = save_random_model(CONFIGS[name](), folder)
    if name in _CHECKPOINT_EDITS:
        weights = folder / "model.safetensors"
        edited = _CHECKPOINT_EDITS[name](load_file(weights))
        save_file({key: tensor.clone() for key, tensor in edited.items()}, weights)
    return str(folder), model


def folder_of(name, parent):
    return build(name, parent)[0]


def greedy_tokens(name, parent, prompts, count):
    """What Transformers answers."""
    _, model = build(name, parent)
    # Where vLLM serves a model through Transformers' own class, it makes that class ask for this.
    model.base_model.do_not_compile = True
    answers = []
    for prompt in prompts:
        tokens = list(prompt)
        with torch.no_grad():
            for _ in range(count):
                logits = model(torch.tensor([tokens]), use_cache=False).logits
                (best, second), (token, _) = logits[0, -1].topk(2)
                assert best - second > _TIE, "a GPU rounds this either way; choose another prompt"
                tokens.append(int(token))
        answers.append(tokens[len(prompt) :])
    return answers


def _with_vllms_norm_names(weights):
    return {
        key.replace("attention_layer_norm", "input_layernorm").replace(
            "feedforward_layer_norm", "post_attention_layernorm"
        ): tensor
        for key, tensor in weights.items()
    }


def _as_eagle_head(weights):
    layer = {
        key.removeprefix("model."): tensor
        for key, tensor in weights.items()
        if ".layers." in key and "input_layernorm" not in key
    }
    return layer | {"fc.weight": torch.randn(64, 128) / 10}


_CHECKPOINT_EDITS = {
    "gdn_hybrid": _with_vllms_norm_names,
    "eagle": _as_eagle_head,
    "narrow_eagle": _as_eagle_head,
}
