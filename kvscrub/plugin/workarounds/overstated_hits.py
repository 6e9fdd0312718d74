"""Stops a hybrid model with a drafter from getting a longer prefix hit than its blocks hold.

A drafter's cache group looks one block further, and then gives that block up. If vLLM cannot tell
which groups are the drafter's, it asks that of all. A Mamba group never gives a block up, so before
0.26 the hit can end after the attention layers' last block, and the request reads a new one.

This can go when 0.26 is the oldest supported release.
"""

from collections.abc import Callable

from kvscrub.integration.attributes import require
from kvscrub.integration.selection import integration_for
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import KVCacheCoordinator, Scheduler
from kvscrub.plugin.patching import replaced


def is_needed(scheduler: Scheduler) -> bool:
    coordinator = scheduler.kv_cache_manager.coordinator
    device_type = scheduler.vllm_config.device_config.device_type
    return bool(
        scheduler.num_spec_tokens
        and require(scheduler, "kv_cache_config.has_mamba_layers")
        and probes.GROUPS_BY_SPEC.exists_on(coordinator)
        and not integration_for(device_type).has_own_prefix_lookup
        # The release that exempted Mamba groups also let a hit end inside a block.
        and not probes.PARTIAL_HITS.exists_on(coordinator)
    )


def look_no_further_for_mamba(
    coordinator: KVCacheCoordinator, find_longest_cache_hit: Callable[..., object], *args: object
) -> object:
    from vllm.v1.kv_cache_interface import MambaSpec

    groups = [
        group._replace(use_eagle=False) if isinstance(group.spec, MambaSpec) else group
        for group in require(coordinator, probes.GROUPS_BY_SPEC.name)
    ]
    with replaced(coordinator, probes.GROUPS_BY_SPEC.name, groups):
        return find_longest_cache_hit(*args)
