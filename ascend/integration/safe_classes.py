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
