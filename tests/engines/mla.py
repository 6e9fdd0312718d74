"""An MLA model on the CPU. Its cache is the real one, but its arithmetic needs compiled kernels."""

_BACKEND = "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"


def fill_cache_instead_of_attending(patches):
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.platforms import current_platform

    def fill_cache(layer, query, *args, output_shape, **kwargs):
        layer.kv_cache.fill_(1)
        return query.new_zeros(output_shape)

    patches.setattr(type(current_platform), "get_attn_backend_cls", lambda *_, **__: _BACKEND)
    patches.setattr(type(current_platform), "num_compute_units", lambda *_: 1)
    patches.setattr(mla_attention, "get_mla_prefill_backend", lambda config: _NoPrefill)
    patches.setattr(mla_attention.MLAAttention, "forward", fill_cache)


def keep_prefix_caching(patches):
    """vLLM's CPU platform turns it off for MLA, together with chunked prefill."""
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def update_all_else(config):
        tokens_per_step = config.scheduler_config.max_num_batched_tokens
        update(config)
        config.scheduler_config.max_num_batched_tokens = tokens_per_step
        config.scheduler_config.enable_chunked_prefill = True
        config.cache_config.enable_prefix_caching = True

    patches.setattr(
        type(current_platform), "check_and_update_config", staticmethod(update_all_else)
    )


class _NoPrefill:
    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: self
