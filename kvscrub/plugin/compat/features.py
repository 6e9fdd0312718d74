"""Changes in vLLM's behaviour that no attribute shows, read from the functions that changed.

If vLLM renames what one of these looks for, it answers False. A test pins each release's answers.
"""

import inspect
import re
from importlib import import_module

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes


def scheduler_counts_tokens_in_flight() -> bool:
    """From 0.26, a sliding window moves only past the tokens whose steps have ended."""
    from vllm.v1.request import Request

    return "num_in_flight_tokens" in Request.__init__.__code__.co_names


def prefix_lookup_exempts_mamba() -> bool:
    """From 0.26, the search for a prefix hit gives a Mamba group no extra block for a drafter.

    Ask only on a release that has draft groups. 0.35 has rewritten that search.
    """
    from vllm.v1.core.kv_cache_coordinator import HybridKVCacheCoordinator

    return "MambaSpec" in HybridKVCacheCoordinator.find_longest_cache_hit.__code__.co_names


def mamba_decodes_padded_prompts() -> bool:
    """From 0.30, Mamba layers run a prompt's last token as a decode if it is padded with drafts.

    The scheduler pads it so from 0.25. In between, Mamba layers take that row for a prefill.
    """
    mamba = import_module("vllm.v1.attention.backends.mamba_attn")
    classify = require(mamba, "BaseMambaAttentionMetadataBuilder._compute_common_metadata")
    return "num_decode_draft_tokens_cpu" in inspect.signature(classify).parameters


def offloading_loads_wait_for_compute() -> bool:
    """From 0.28, a CPU offload's stream waits for the compute stream before a load too.

    Earlier releases have the same statement under an `if`, for stores only. From 0.36 the module
    is gone, and the connector's `has_unordered_loads` gives the answer.
    """
    try:
        worker = import_module("vllm.v1.kv_offload.cpu.gpu_worker")
    except ModuleNotFoundError:
        return False
    source = inspect.getsource(require(worker, "SingleDirectionOffloadingHandler.transfer_async"))
    return bool(re.search(r"(?m)^ {8}stream\.wait_stream\(.*current_stream\(\)\)$", source))


def scheduler_takes_longest_hit_of_any_group() -> bool:
    """From 0.24 to 0.26, it does so for a hybrid model beside a KV connector.

    Later releases fall back to the common hit when the connector loads nothing.
    """
    from vllm.v1.core.sched.scheduler import Scheduler

    return probes.HIT_PER_GROUP.name in inspect.unwrap(Scheduler.schedule).__code__.co_names
