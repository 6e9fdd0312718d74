"""The cache specs and managers whose blocks are known to be safe to clear.

A class belongs here if its blocks hold only what the requests that use them have written, and if
it takes every block from the pool's `get_new_blocks`. A subclass is not trusted for its base:
vLLM's static sinks derive from full attention, and keep data that no request wrote.
"""

from collections.abc import Iterable

from kvscrub.integration.selection import integration_for

_SPECS = (
    "AttentionSpec",
    "ChunkedLocalAttentionSpec",
    "CircularBufferSpec",
    "CrossAttentionSpec",
    "EncoderOnlyAttentionSpec",
    "FullAttentionSpec",
    "HiddenStateCacheSpec",
    "KpoolTailSpec",
    "MambaSpec",
    "MLAAttentionSpec",
    "RSWASpec",
    "SlidingWindowMLASpec",
    "SlidingWindowSpec",
    "TQFullAttentionSpec",
)
_MANAGERS = (
    "ChunkedLocalAttentionManager",
    "CircularBufferManager",
    "CrossAttentionManager",
    "DFlashSlidingWindowManager",
    "FullAttentionManager",
    "KpoolTailManager",
    "MambaManager",
    "RSWAManager",
    "SlidingWindowManager",
)
SAFE_CACHE_CLASSES = frozenset(
    [
        *(f"vllm.v1.kv_cache_interface.{name}" for name in _SPECS),
        *(f"vllm.v1.core.single_type_kv_cache_manager.{name}" for name in _MANAGERS),
        "vllm.models.kimi_k3.common.dsa_cache.SelfAddressedMLASpec",
        "vllm.models.nemotron_shortcut.nvidia.sdsa.sdsa_cache.SdsaCoreSpec",
        "vllm.models.nemotron_shortcut.nvidia.sdsa.sdsa_cache.SdsaIndexerSpec",
        "vllm.v1.attention.backends.flashinfer.NVFP4AttentionSpec",
    ]
)


def limits_for_unknown_classes(specs_or_managers: Iterable[object], device_type: str) -> list[str]:
    """Return a limit for each class that neither this list nor the device's vendor calls safe."""
    names = {f"{type(one).__module__}.{type(one).__qualname__}" for one in specs_or_managers}
    unknown = names - SAFE_CACHE_CLASSES - integration_for(device_type).safe_cache_classes
    return [
        f"the cache uses {name}, whose blocks are not known to be safe to clear"
        for name in sorted(unknown)
    ]
