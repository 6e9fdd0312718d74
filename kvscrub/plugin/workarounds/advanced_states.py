"""Keeps a prompt's hash off a recurrent state that decoding has advanced.

With `--prefix-match-unit`, a prompt can end at a hash boundary inside a block. vLLM moves that hash
to a copy of the state before decoding begins. An asynchronous scheduler does not know the first
token by then, so it caches the prompt again, and the running state gets the hash as well.

This can go when 0.33 is the oldest supported release, which hashes no state at a prompt's end.
"""

from collections.abc import Callable

from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.engine import CacheKind, cache_kinds
from kvscrub.plugin.compat.protocols import KVCacheManager, Request, SingleTypeKVCacheManager


def affected_managers(manager: KVCacheManager) -> list[SingleTypeKVCacheManager]:
    if not probes.PARTIAL_HITS.read(manager.coordinator):
        return []
    groups = zip(manager.coordinator.single_type_managers, cache_kinds(manager), strict=True)
    return [
        group
        for group, kind in groups
        if kind is CacheKind.RECURRENT and probes.CACHE_PARTIAL_TAIL.exists_on(group)
    ]


def cache_prompt_once(
    cache_partial_tail: Callable[..., object],
    request: Request,
    num_tokens: int,
    *args: object,
    **kwargs: object,
) -> object:
    """None says that nothing was cached."""
    # A request has placeholders only once an earlier step has taken the end of its prompt.
    if request.num_output_placeholders and num_tokens == request.num_prompt_tokens:
        return None
    return cache_partial_tail(request, num_tokens, *args, **kwargs)
