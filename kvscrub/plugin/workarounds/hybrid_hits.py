"""Stops a hybrid model's request from resuming on a recurrent state that it does not have.

With a KV connector, vLLM 0.24 to 0.26 take the longest prefix hit of any cache group, and expect
the connector to load what the other groups lack. If it loads nothing, the request reads a new
block as its state: another request's bytes, or zeros once kvscrub has cleared it.

This can go when 0.27 is the oldest supported release.
"""

from collections.abc import Callable, Sequence

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.features import scheduler_takes_longest_hit_of_any_group
from kvscrub.plugin.compat.protocols import KVCacheBlock, KVCacheCoordinator


def is_needed(coordinator: KVCacheCoordinator) -> bool:
    is_hybrid = probes.HIT_PER_GROUP.exists_on(coordinator)
    return is_hybrid and scheduler_takes_longest_hit_of_any_group()


def same_hit_for_each_group(
    coordinator: KVCacheCoordinator,
    find_hit_per_group: Callable[..., object],
    block_hashes: Sequence[bytes],
    max_length: int,
) -> tuple[Sequence[list[KVCacheBlock]], tuple[int, ...]]:
    """Look for a prefix hit in the way that vLLM does without a connector."""
    blocks, length, *_ = require(coordinator, "find_longest_cache_hit")(block_hashes, max_length)
    return blocks, (length,) * len(blocks)
