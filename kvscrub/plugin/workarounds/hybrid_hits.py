"""Stops a hybrid model's request from resuming on a recurrent state that it does not have.

With a KV connector, vLLM 0.24 to 0.26 take the longest prefix hit of any cache group, and expect
the connector to load what the other groups lack. If it loads nothing, the request reads a new
block as its state: another request's bytes, or zeros once kvscrub has cleared it. They also
give a hit to a request that must have none, such as one that asks for its prompt's logprobs.

This can go when 0.27 is the oldest supported release.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias
from weakref import WeakValueDictionary

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.features import scheduler_takes_longest_hit_of_any_group
from kvscrub.plugin.compat.protocols import KVCacheBlock, KVCacheCoordinator, Request

_HitByGroup: TypeAlias = tuple[Sequence[list[KVCacheBlock]], tuple[int, ...]]


def is_needed(coordinator: KVCacheCoordinator) -> bool:
    is_hybrid = probes.HIT_PER_GROUP.exists_on(coordinator)
    return is_hybrid and scheduler_takes_longest_hit_of_any_group()


class HybridHits:
    """Gives a request the hit that all cache groups have, unless a load brings its state.

    A NIXL decode node loads the state whatever the local hit, and would otherwise transfer the
    attention blocks that it already has. A lookup is not told whose it is, so a request for which
    the first answer turns out wrong is looked up again in the next step.
    """

    def __init__(self, coordinator: KVCacheCoordinator, loads_bring_state: bool) -> None:
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        self._coordinator, self._loads_bring_state = coordinator, loads_bring_state
        managers = enumerate(coordinator.single_type_managers)
        self._attention_groups = [i for i, one in managers if isinstance(one, FullAttentionManager)]
        self._last_lengths: tuple[int, ...] = ()
        self._looked_up_before = WeakValueDictionary[int, Request]()
        """By the identity of the request's list of hashes, which is all that a lookup is given."""

    def find_hit(
        self,
        find_hit_per_group: Callable[[Sequence[bytes], int], _HitByGroup],
        block_hashes: Sequence[bytes],
        max_length: int,
    ) -> _HitByGroup:
        request = self._looked_up_before.get(id(block_hashes))
        if request is None and self._loads_bring_state:
            blocks, self._last_lengths = find_hit_per_group(block_hashes, max_length)
            longest = max(self._last_lengths)
            if all(self._last_lengths[group] == longest for group in self._attention_groups):
                return blocks, self._last_lengths
        if request is not None and probes.SKIP_PREFIX_CACHE.read(request):
            max_length = 0
        find_common_hit = require(self._coordinator, "find_longest_cache_hit")
        blocks, length, *_ = find_common_hit(block_hashes, max_length)
        self._last_lengths = (length,) * len(blocks)
        return blocks, self._last_lengths

    def must_look_again(self, request: Request, num_loaded_tokens: int) -> bool:
        """Call this for the request that was just looked up, once the connector has answered."""
        lengths, self._last_lengths = self._last_lengths, ()
        lacks_state = len(set(lengths)) > 1 and not num_loaded_tokens
        if lacks_state or (any(lengths) and probes.SKIP_PREFIX_CACHE.read(request)):
            self._looked_up_before[id(request.block_hashes)] = request
            return True
        return False
