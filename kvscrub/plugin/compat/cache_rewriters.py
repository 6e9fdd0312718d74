"""Finds the engines in which a full block can be written again, so that no checksum would hold."""

import inspect

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import EngineCore


def reasons_bytes_may_change(engine: EngineCore) -> list[str]:
    """A plugin that compresses the cache moves tokens within their blocks, and frees the rest.

    To do that, it has to change how vLLM allocates a request's slots.
    """
    from vllm.platforms import current_platform

    reasons = []
    if probes.IS_DIFFUSION.read(require(engine, "vllm_config.model_config")):
        reasons.append("a diffusion model writes its tokens more than once")
    allocate_slots = engine.scheduler.kv_cache_manager.allocate_slots
    # Not `__module__`, which `functools.wraps` copies from the original.
    function = allocate_slots.__func__ if inspect.ismethod(allocate_slots) else allocate_slots
    module = function.__globals__["__name__"] if inspect.isfunction(function) else "vllm"
    package = module.partition(".")[0]
    if package not in ("vllm", type(current_platform).__module__.partition(".")[0]):
        reasons.append(
            f"the package {package} has replaced KVCacheManager.allocate_slots, as plugins do that "
            "compress the cache in place"
        )
    return reasons
