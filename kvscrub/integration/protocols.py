"""The parts of vLLM's configuration and model runner that kvscrub uses in every release.

Each protocol has the name of vLLM's class. A test checks every member against a real engine.
`kvscrub.plugin.compat.protocols` describes the engine, the scheduler and the worker.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch


class KVCacheSpec(Protocol):
    block_size: int
    page_size_bytes: int


class KVCacheGroup(Protocol):
    """`KVCacheGroupSpec` before 0.35."""

    layer_names: list[str]


class KVCacheTensor(Protocol):
    size: int


class KVCacheConfig(Protocol):
    num_blocks: int
    kv_cache_tensors: Sequence[KVCacheTensor]
    kv_cache_groups: Sequence[KVCacheGroup]
    has_mamba_layers: bool


class AttentionLayerBase(Protocol):
    """An attention layer, which has one cache tensor, or a recurrent one, which has several."""

    kv_cache: torch.Tensor | Sequence[torch.Tensor]


class AttentionGroup(Protocol):
    backend: type
    layer_names: list[str]
    kv_cache_spec: KVCacheSpec
    kv_cache_group_id: int


class CompilationConfig(Protocol):
    static_forward_context: Mapping[str, AttentionLayerBase]


class CacheConfig(Protocol):
    cache_dtype: str


class DeviceConfig(Protocol):
    device_type: str


class ModelConfig(Protocol):
    enable_sleep_mode: bool
    is_multimodal_model: bool


class ParallelConfig(Protocol):
    data_parallel_index: int
    data_parallel_size: int
    distributed_executor_backend: object
    pipeline_parallel_size: int
    prefill_context_parallel_size: int
    tensor_parallel_size: int
    world_size: int


class SpeculativeConfig(Protocol):
    num_speculative_tokens: int


class KVTransferConfig(Protocol):
    is_kv_producer: bool


class VllmConfig(Protocol):
    compilation_config: CompilationConfig
    device_config: DeviceConfig
    ec_transfer_config: object | None
    kv_transfer_config: KVTransferConfig | None
    model_config: ModelConfig
    parallel_config: ParallelConfig
    speculative_config: SpeculativeConfig | None


class ModelRunner(Protocol):
    """`GPUModelRunner`, V1 or V2, or a vendor's subclass, once it has its cache."""

    device: torch.device
    attn_groups: Sequence[Sequence[AttentionGroup]]
    cache_config: CacheConfig
    compilation_config: CompilationConfig
    kv_cache_config: KVCacheConfig
    parallel_config: ParallelConfig
    speculative_config: SpeculativeConfig | None
    _init_kv_zero_meta: Callable[[], None]
