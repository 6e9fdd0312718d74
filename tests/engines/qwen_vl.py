"""A tiny random Qwen2-VL. Unlike LLaVA, it takes videos, and references to an encoder's outputs."""

import functools
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import BPE

from tests.engines import scenarios
from tests.engines.models import COMMON

_SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START, END, IMAGE, VIDEO = range(4, 8)
SIDE = 56


def tokenizer(special):
    """The special tokens get the ids from `START` on."""
    words = [chr(i) if 32 <= i < 127 else f"<{i}>" for i in range(COMMON["vocab_size"])]
    words[START : START + len(special)] = special
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(BPE({word: i for i, word in enumerate(words)}, [])),
        eos_token="<2>",
        additional_special_tokens=special,
    )


@functools.cache
def folder_of(parent):
    folder = Path(parent, "qwen2_vl")
    head_size = COMMON["hidden_size"] // COMMON["num_attention_heads"]
    sections = [head_size // 4, head_size // 8, head_size // 8]
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": sections}
    config = transformers.Qwen2VLConfig(
        text_config=COMMON | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 64,
            "num_heads": 2,
            "mlp_ratio": 1,
            "hidden_size": COMMON["hidden_size"],
        },
        vision_start_token_id=START,
        vision_end_token_id=END,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.Qwen2VLForConditionalGeneration(config)
    # Far above the usual, so that answers depend on the image.
    for parameter in model.model.visual.merger.parameters():
        parameter.data.normal_(std=0.3)
    model.save_pretrained(folder)
    size = {"shortest_edge": SIDE**2, "longest_edge": SIDE**2}
    transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(size=size),
        tokenizer(_SPECIAL),
        transformers.Qwen2VLVideoProcessor(size=size),
    ).save_pretrained(folder)
    return str(folder)


def pixels(seed, *frames, shape=(SIDE, SIDE)):
    return np.random.default_rng(seed).integers(0, 256, (*frames, *shape, 3), np.uint8)


def ask(llm, modality, item, salt=None, uuid=None, **extra_args):
    placeholder = VIDEO if modality == "video" else IMAGE
    prompt = scenarios.salted([START, placeholder, END, *scenarios.random_prompt(3, 18)], salt)
    prompt["multi_modal_data"] = {modality: item if isinstance(item, dict) else [item]}
    prompt |= {"multi_modal_uuids": {modality: [uuid]}} if uuid is not None else {}
    sampling = scenarios.greedy(1, logprobs=0, extra_args=extra_args)
    return llm.generate(prompt, sampling, use_tqdm=False)[0]
