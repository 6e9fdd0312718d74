"""vLLM's own zeroer over plain tensors, as the peer in `kvscrub bench`. No server loads this."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import cast

import torch

from kvscrub.plugin.compat import probes

_KERNEL_BLOCK_SIZE = 16


def create_stock_zeroer(
    layers: list[torch.Tensor], num_blocks: int, backend: str
) -> Callable[[list[int]], None]:
    """Build the zeroer that vLLM would use in place of `backend`, and return its `zero_block_ids`.

    Each layer has its blocks on the first axis. Raises `NotImplementedError` if this release has
    no zeroer for the layers' device.
    """
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
    from vllm.v1.worker.utils import AttentionGroup

    device = layers[0].device
    zeroer_class = _class_for(device, backend)
    context = {str(index): SimpleNamespace(kv_cache=layer) for index, layer in enumerate(layers)}
    block_size = len(layers[0]) // num_blocks * _KERNEL_BLOCK_SIZE
    spec_class = probes.FULL_ATTENTION_SPEC.read(specs) or specs.AttentionSpec
    spec = spec_class(block_size=block_size, num_kv_heads=1, head_size=64, dtype=torch.uint8)
    # Each release takes some of these.
    arguments = {
        "device": device,
        "attn_groups_iter": [AttentionGroup(TritonAttentionBackend, list(context), spec, 0)],
        "kernel_block_sizes": [_KERNEL_BLOCK_SIZE],
        "static_forward_context": context,
        "num_blocks": num_blocks,
        "pin_memory": device.type != "cpu",
        "cache_dtype": "auto",
    }
    taken = arguments.keys() & inspect.signature(zeroer_class).parameters.keys()
    zeroer = zeroer_class(**{name: arguments[name] for name in taken})
    zero_block_ids: Callable[[list[int]], None] = zeroer.zero_block_ids
    return zero_block_ids


def _class_for(device: torch.device, backend: str) -> type:
    if device.type == "cuda" or backend == "cuda":
        return cast(type, import_module("vllm.v1.worker.utils").KVBlockZeroer)
    if device.type == "cpu":
        with suppress(ImportError, AttributeError):
            return cast(type, import_module("vllm.v1.worker.cpu.utils").CPUKVBlockZeroer)
    raise NotImplementedError(f"this release has no zeroer class for a {device.type} device")
