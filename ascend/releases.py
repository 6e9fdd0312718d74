"""What differs between vllm-ascend 0.23 (the V1 runner) and 0.35 (V2), found by probing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from kvscrub.adapters.hooks import require
from kvscrub.adapters.ranges import Ranges, concatenate

_KERNEL_WORD_BYTES = 4


def zeroer_attribute(runner: Any) -> str:
    if hasattr(runner, "kv_block_zeroer"):
        return "kv_block_zeroer"
    require(runner, "_zero_block_ids")
    return "_kv_block_zeroer"


def layer_specs(config: Any) -> list[dict[str, Any]]:
    """For each cache group, the spec of each layer that has memory of its own."""
    owners = {
        name
        for tensor in config.kv_cache_tensors
        for name in (tensor.shared_by if hasattr(tensor, "shared_by") else tensor.layers)
    }
    return [
        {name: _spec_of(group, name) for name in group.layer_names if name in owners}
        for group in config.kv_cache_groups
    ]


def _spec_of(group: Any, layer_name: str) -> Any:
    holder = group if hasattr(group, "kv_cache_specs") else require(group, "kv_cache_spec")
    return holder.kv_cache_specs[layer_name] if hasattr(holder, "kv_cache_specs") else holder


def layer_cache(runner: Any, layer_name: str) -> Any:
    """Some of 0.35's layers unpack what they are bound to, so prefer the runner's own record."""
    recorded = getattr(runner, "kv_caches_by_layer", None) or {}
    if layer_name in recorded:
        return recorded[layer_name]
    return require(runner.compilation_config.static_forward_context[layer_name], "kv_cache")


def kernel_block_size(entry: int | list[int]) -> int:
    """0.23 lists a group's candidates, and uses the first."""
    return entry if isinstance(entry, int) else entry[0]


def unserved_features(runner: Any) -> Iterator[str]:
    if getattr(runner, "sparse_kv_offload_manager", None) is not None:
        yield "sparse KV offload keeps part of the cache on the host"
    if getattr(getattr(runner, "kvpp", None), "scheduler", None) is not None:
        yield "KVPP moves layers' caches through buffers that a clear could race"
    if getattr(runner, "enable_hamming_sparse", False):
        yield "Hamming sparse attention keeps hashes of the keys outside the cache"


def triton_kernel_ranges(stock_zeroer: Any) -> Ranges | None:
    """The bytes that vllm-ascend's Triton zeroer writes, read from its own address tables."""
    parts = []
    for kernel in getattr(stock_zeroer, "_zeroers", [stock_zeroer]):
        match getattr(kernel, "_meta", ()):
            case None:
                continue
            case (torch.Tensor() as addresses, int(page), int(), int()):
                lengths = strides = np.full(len(addresses), page)
            case (torch.Tensor() as addresses, torch.Tensor() as steps, pages, _, _, _):
                lengths, strides = pages.cpu().numpy(), steps.cpu().numpy()
            case _:
                return None
        starts = addresses.cpu().numpy().astype(np.int64)
        parts.append(Ranges(starts, lengths * _KERNEL_WORD_BYTES, strides * _KERNEL_WORD_BYTES))
    return concatenate(parts) if parts else None


def launch_triton_kernel(stock_zeroer: Any, block_ids: list[int]) -> None:
    if hasattr(stock_zeroer, "_id_cap"):
        # 0.23 stages every call's ids in one buffer, even while the last copy from it is pending.
        # With no capacity it takes a new one, which torch keeps until its copy has run.
        stock_zeroer._id_cap = 0
    stock_zeroer.zero_block_ids(block_ids)
