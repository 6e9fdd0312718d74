"""Putting a NaN into a real engine: into its cache, or into one token's embedding."""

import shutil
import string
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

BAD_TOKEN, BAD_CHARACTER = 5, "!"
# A NaN in a full block also fails its checksum. The background check goes by the clock, and could
# find it before the request that a test has in mind.
_CHECKSUMS = {"KVSCRUB_VERIFY": "", "KVSCRUB_SCRUB_PERIOD": "off"}
RECOVER, ABORT = (_CHECKSUMS | {"KVSCRUB_ON_NAN": value} for value in ("recover", "abort"))
UNCHECKED = {"KVSCRUB_ON_NAN": "off", "KVSCRUB_VERIFY": "off"}
BY_DEFAULT = _CHECKSUMS | {"KVSCRUB_ON_NAN": ""}
"""The same as no setting, but it tells a `Host` that the call is meant to meet a NaN."""
WITHOUT_SEARCH = {"KVSCRUB_BACKEND": "torch"}
"""That back end does not search a prefill's blocks, so only the logits can show a NaN."""


def with_bad_token(model):
    """Returns the folder of a copy of the checkpoint in which `BAD_TOKEN`'s embedding is NaN."""
    folder = Path(f"{model}-with-nan")
    if not folder.exists():
        shutil.copytree(model, folder)
        weights = load_file(folder / "model.safetensors")
        (name,) = [key for key in weights if "embed_tokens" in key or "word_embeddings" in key]
        weights[name][BAD_TOKEN] = torch.nan
        save_file(weights, folder / "model.safetensors")
        if not (folder / "vocab.txt").exists():
            save_tokenizer(folder)
    return str(folder)


def save_tokenizer(folder):
    """One character to a token, for grammars and chats."""
    special = [f"<{number}>" for number in range(9)]
    characters = [*string.ascii_letters, *map(chr, range(0x4E00, 0x5200))]
    special[BAD_TOKEN] = BAD_CHARACTER
    vocabulary = {text: token for token, text in enumerate([*special, *characters][:1024])}
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(BPE(vocabulary, [])),
        eos_token="<2>",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    ).save_pretrained(folder)


def tensors_of(layer):
    cache = getattr(layer, "kv_cache", ())
    return [cache] if isinstance(cache, torch.Tensor) else cache


@torch.inference_mode()
def damage(layer, block_ids, num_blocks, value=torch.nan):
    for tensor in tensors_of(layer):
        tensor.unflatten(0, (num_blocks, -1))[block_ids] = value


def hide_from_logits(layers):
    """Have attention turn NaN into zero, as FlashAttention 3 does to a split of a long context."""

    def attend(forward, *args, **kwargs):
        return forward(*args, **kwargs).nan_to_num(0)

    for name, layer in layers.items():
        if name.endswith(".attn"):
            # Not a forward hook, because vLLM's Transformers back end calls `forward` itself.
            layer.forward = partial(attend, layer.forward)


def damage_in(driver, layer, block_ids, value=torch.nan):
    damage(driver.layers[layer], block_ids, driver.pool.num_gpu_blocks, value)


def cached_blocks(driver, layer):
    """The cached blocks of the layer's group, in the order of their tokens. Needs one prompt."""
    from vllm.v1.core.kv_cache_utils import get_group_id

    groups = driver.scheduler.kv_cache_config.kv_cache_groups
    # vLLM frees a request's blocks from the last to the first.
    freed = reversed(driver.pool.free_block_queue.get_all_free_blocks())
    return [
        block.block_id
        for block in freed
        if block.block_hash and layer in groups[get_group_id(block.block_hash)].layer_names
    ]


def blocks_with_nan(driver):
    """In any layer, held or free. Give all layers one dtype, since groups overlay their bytes."""
    return {
        block
        for layer in driver.layers.values()
        for tensor in tensors_of(layer)
        for by_block in [tensor.unflatten(0, (driver.pool.num_gpu_blocks, -1))]
        for block in by_block.isnan().flatten(1).any(1).nonzero().flatten().tolist()
    }


class Damager:
    """A `worker_extension_cls`, for engines whose workers have processes of their own."""

    def hide_nans(self):
        hide_from_logits(self.model_runner.compilation_config.static_forward_context)

    def damage_layer(self, name, block_ids, rank):
        layers = self.model_runner.compilation_config.static_forward_context
        if self.rank == rank:
            damage(layers[name], block_ids, self.model_runner.kv_cache_config.num_blocks)
