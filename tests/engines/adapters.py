"""Random LoRA adapters for the dense model. The judge is Transformers, with one merged into it."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK, WIDTH, TARGETS = 8, 64, ["k_proj", "v_proj"]
LORA = {"enable_lora": True, "max_lora_rank": RANK}


def save_adapter(folder, seed):
    """In PEFT's format, with a scale of one."""
    folder.mkdir(exist_ok=True)
    generator = torch.Generator().manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{half}.weight": (
            torch.randn(shape, generator=generator) / 5
        )
        for layer in range(2)
        for target in TARGETS
        for half, shape in [("A", (RANK, WIDTH)), ("B", (WIDTH, RANK))]
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def merged(model, adapter_folder):
    from transformers import AutoModelForCausalLM

    judge = AutoModelForCausalLM.from_pretrained(model)
    weights = load_file(Path(adapter_folder, "adapter_model.safetensors"))
    for name, parameter in judge.named_parameters():
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        if f"{stem}.lora_A.weight" in weights:
            parameter.data += weights[f"{stem}.lora_B.weight"] @ weights[f"{stem}.lora_A.weight"]
    return judge
