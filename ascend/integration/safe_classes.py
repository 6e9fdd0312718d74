"""vllm-ascend's own cache specs and managers whose blocks are known to be safe to clear."""

_NAMES_BY_MODULE = {
    "core.kv_cache_compat": (
        "ChunkedLocalAttentionSpec",
        "CircularBufferSpec",
        "CrossAttentionSpec",
        "EncoderOnlyAttentionSpec",
        "FullAttentionSpec",
        "LegacyMambaSpec",
        "LegacyMLAAttentionSpec",
        "RSWASpec",
        "SlidingWindowMLASpec",
        "SlidingWindowSpec",
    ),
    "core.kv_cache_interface": (
        "AscendCircularBufferSpec",
        "AscendIndexerKPoolSpec",
        "AscendIndexerKPoolTailSpec",
        "AscendMiniMaxM3Int8CacheSpec",
        "AscendMLAAttentionSpec",
        "AscendSFAIndexerCacheSpec",
        "AscendSlidingWindowMLASpec",
    ),
    "core.single_type_kv_cache_manager": (
        "AscendCircularBufferManager",
        "CompressAttentionManager",
    ),
    "models.glm5next.kv_cache": ("KpoolTailManager",),
    "models.hy_v4_flash.config": ("PackedSlidingWindowSpec",),
    "models.qwen4_exp.c8_formats": ("QSAInt8C8Spec", "QSAMXFP4Spec", "QSAMXFP8Spec", "QSAMXSpec"),
    "patch.platform.patch_mamba_manager": ("AscendMambaManager",),
}
SAFE_CACHE_CLASSES = frozenset(
    f"vllm_ascend.{module}.{name}" for module, names in _NAMES_BY_MODULE.items() for name in names
)

CONSTANT_CACHE_SPECS = frozenset(
    f"vllm_ascend.core.{name}"
    for name in (
        "kv_cache_compat.ChunkedLocalAttentionSpec",
        "kv_cache_compat.CrossAttentionSpec",
        "kv_cache_compat.FullAttentionSpec",
        "kv_cache_compat.LegacyMambaSpec",
        "kv_cache_compat.LegacyMLAAttentionSpec",
        "kv_cache_compat.RSWASpec",
        "kv_cache_compat.SlidingWindowMLASpec",
        "kv_cache_compat.SlidingWindowSpec",
        "kv_cache_interface.AscendMLAAttentionSpec",
    )
)
"""Those that stand for a spec of vLLM's whose blocks never change once they are full."""
