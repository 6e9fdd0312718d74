"""Ids and a forget work for a video and for audio as they do for an image."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import kvscrub
from tests.engines import qwen_vl, scenarios, vision
from tests.engines.models import COMMON
from tests.engines.releases import RELEASE
from tests.engines.vision import score
from tests.plugin.tenants.test_media import TORCH, held_by, same

pytestmark = pytest.mark.skipif(RELEASE < (0, 31), reason="needs an older Transformers")
AUDIO_TOKENS = ["<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"]
RATE = 16_000


def audio_model(parent):
    """A tiny random Qwen2-Audio."""
    folder = Path(parent, "qwen2_audio")
    sizes = {"d_model": 64, "encoder_ffn_dim": 64, "encoder_attention_heads": 2}
    config = transformers.Qwen2AudioConfig(
        text_config=COMMON | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]},
        audio_config=sizes | {"encoder_layers": 1, "num_mel_bins": 80},
        audio_token_index=qwen_vl.IMAGE,
    )
    torch.manual_seed(0)
    model = transformers.Qwen2AudioForConditionalGeneration(config)
    # Far above the usual, so that answers depend on the sound.
    for name, parameter in model.named_parameters():
        if "projector" in name or "conv" in name:
            parameter.data.normal_(std=0.3)
    model.save_pretrained(folder)
    extractor, tokenizer = transformers.WhisperFeatureExtractor(), qwen_vl.tokenizer(AUDIO_TOKENS)
    transformers.Qwen2AudioProcessor(extractor, tokenizer).save_pretrained(folder)
    return str(folder)


def item_of(modality, seed):
    if modality == "video":
        return qwen_vl.pixels(seed, 2)
    return np.sin(np.arange(RATE // 8, dtype=np.float32) * (seed + 1)), RATE


def use_one_id_for_two_items(model, options, modality):
    def ask(seed, salt, uuid=None):
        item = None if seed is None else item_of(modality, seed)
        return score(qwen_vl.ask(llm, modality, item, salt, uuid))

    with scenarios.engine(model, options) as llm:
        about = [ask(seed, "cold") for seed in range(2)]
        assert about[0] != same(about[1])
        assert [ask(0, "a", "clip"), ask(1, "b", "clip")] == same(about)
        held = held_by(llm)
        assert kvscrub.forget(llm, "a")["not_reached"] == []
        assert held_by(llm) == [count - 1 for count in held]
        assert ask(None, "b", "clip") == same(about[1])
        with pytest.raises(ValueError, match="Cache miss"):
            ask(None, "a", "clip")


@pytest.mark.parametrize(
    ("modality", "build"), [("video", qwen_vl.folder_of), ("audio", audio_model)]
)
def test_each_tenant_has_its_own_ids_and_a_forget_drops_its_items(cpu_host, modality, build):
    arguments = cpu_host.run(build, cpu_host.models), vision.options_for(cpu_host), modality
    cpu_host.run(use_one_id_for_two_items, *arguments, environment=TORCH)
