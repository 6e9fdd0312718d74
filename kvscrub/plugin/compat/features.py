"""Changes in vLLM's behaviour, each known by a parameter or a member that came with it.

A test pins each release's answers, so that a rename cannot pass for a change of behaviour.
"""

import inspect
from importlib import import_module

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes


def scheduler_counts_tokens_in_flight() -> bool:
    """From 0.26, a sliding window moves only past the tokens whose steps have ended."""
    from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator

    move_window = require(KVCacheCoordinator, "remove_skipped_blocks")
    return "total_computed_tokens" not in inspect.signature(move_window).parameters


def mamba_decodes_padded_prompts() -> bool:
    """From 0.30, Mamba layers run a prompt's last token as a decode if it is padded with drafts.

    The scheduler pads it so from 0.25. In between, Mamba layers take that row for a prefill.
    """
    mamba = import_module("vllm.v1.attention.backends.mamba_attn")
    classify = require(mamba, "BaseMambaAttentionMetadataBuilder._compute_common_metadata")
    return "num_decode_draft_tokens_cpu" in inspect.signature(classify).parameters


def offloading_loads_wait_for_compute() -> bool:
    """From 0.28, a CPU offload's stream waits for the compute stream before a load too.

    No name came with that change, and a wrong True would let a clear erase a load. So the version
    decides: a build that does not know its own gets False, which only makes the host wait.
    From 0.36, ask the connector's `has_unordered_loads` instead.
    """
    import vllm
    from packaging.version import InvalidVersion, Version

    try:
        return Version("0.28.0") <= Version(vllm.__version__) < Version("0.36.0.dev0")
    except InvalidVersion:
        return False


def scheduler_takes_longest_hit_of_any_group() -> bool:
    """From 0.24 to 0.26, it does so for a hybrid model with a KV connector.

    Later releases ask the cache manager, which can fall back to the hit that all groups have.
    """
    from vllm.v1.core.kv_cache_coordinator import HybridKVCacheCoordinator
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    can_fall_back = "get_computed_blocks_for_connector" in dir(KVCacheManager)
    return probes.HIT_PER_GROUP.exists_on(HybridKVCacheCoordinator) and not can_fall_back
