"""A tiny random LLaVA, which turns an image into four tokens, and pictures to ask it about."""

import base64
import functools
import io
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE

from tests.engines import scenarios
from tests.engines.models import COMMON
from tests.engines.releases import RELEASE

IMAGE_TOKEN, SIDE = 5, 28
PROMPT = [IMAGE_TOKEN, *scenarios.random_prompt(3, 18)]
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endfor %}"
)


@functools.cache
def folder_of(parent):
    folder = Path(parent, "vision")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**COMMON, architectures=["LlamaForCausalLM"]),
        vision_config=transformers.CLIPVisionConfig(
            **sizes, num_hidden_layers=1, image_size=SIDE, patch_size=SIDE // 2
        ),
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-1,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config)
    # Far above the usual, so that answers depend on the image.
    for parameter in model.model.multi_modal_projector.parameters():
        parameter.data.normal_(std=0.3)
    model.save_pretrained(folder)
    # Some versions of Transformers leave this part out of the names, and vLLM needs it.
    weights = {
        re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): one.clone()
        for name, one in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors")
    words = [chr(i) if 32 <= i < 127 else f"<{i}>" for i in range(COMMON["vocab_size"])]
    words[IMAGE_TOKEN] = "<image>"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(BPE({word: i for i, word in enumerate(words)}, [])),
        eos_token="<2>",
        extra_special_tokens={"image_token": "<image>"},
    )
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SIDE),
        tokenizer,
        patch_size=SIDE // 2,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)
    return str(folder)


def can_be_served():
    """vLLM 0.26 to 0.30 import a name for LLaVA that the newest Transformers no longer has."""
    try:
        import_module("vllm.model_executor.models.llava")
    except ImportError:
        return False
    return True


def model_in(host):
    if RELEASE < (0, 31) and not host.run(can_be_served):
        pytest.skip("this vLLM cannot serve LLaVA with this Transformers")
    return host.run(folder_of, host.models)


def options_for(host, **options):
    vision = {"skip_tokenizer_init": False, "skip_mm_profiling": True}
    cache = {"enable_prefix_caching": True, "num_gpu_blocks_override": 48}
    return host.engine_defaults | vision | cache | options


def encoder_store(folder, role="ec_both"):
    connector = {"ec_connector": "ECExampleConnector", "ec_role": role}
    return connector | {"ec_connector_extra_config": {"shared_storage_path": str(folder)}}


def picture(seed, channels=3):
    pixels = np.random.default_rng(seed).integers(0, 256, (SIDE, SIDE, channels), np.uint8)
    return Image.fromarray(pixels)


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def prompt_with(seed, salt=None, uuid=None):
    """With no seed, the request has only the id."""
    prompt = scenarios.salted(PROMPT, salt)
    prompt["multi_modal_data"] = {"image": [None if seed is None else picture(seed)]}
    return prompt | ({"multi_modal_uuids": {"image": [uuid]}} if uuid else {})


def score(output):
    """What stands for an answer: its first token's log-probability."""
    return output.outputs[0].cumulative_logprob


def ask(llm, seed, salt=None, uuid=None):
    sampling = scenarios.greedy(1, logprobs=0)
    return llm.generate(prompt_with(seed, salt, uuid), sampling, use_tqdm=False)[0]
