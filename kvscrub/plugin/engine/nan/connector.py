"""Keeps a KV connector from loading a NaN back into the cache, and from storing one."""

from collections import OrderedDict
from collections.abc import Callable

from kvscrub.integration.connectors import Stores
from kvscrub.plugin.compat.connector_internals import stop_offloading
from kvscrub.plugin.compat.protocols import Request, Scheduler
from kvscrub.plugin.engine.connector.plan import ConnectorPlan
from kvscrub.plugin.patching import Attachment, call_after, call_before, wrap
from kvscrub.plugin.workarounds.evicted_stores import discard_stores_of_evicted_blocks

MOST_BAD_HASHES = 65_536

LOADED_TOKENS: Attachment[int] = Attachment("loaded_tokens")
"""Kept on a request: how many tokens the connector loaded when the request was last admitted."""
_MUST_NOT_LOAD: Attachment[bool] = Attachment("must_not_load")


class ConnectorFilter:
    """vLLM has no way to remove one entry from a connector's store, so this refuses its loads."""

    def __init__(self, scheduler: Scheduler, plan: ConnectorPlan) -> None:
        pool = scheduler.kv_cache_manager.block_pool
        self._hash_block_size = pool.hash_block_size
        self._has_store = bool(plan.with_own_cache)
        self._bad_hashes: OrderedDict[bytes, None] = OrderedDict()
        self._offloading = plan.with_stores(Stores.LIKE_OFFLOADING)
        # Hook the outermost connector: the scheduler gives it a whole load, and only a
        # `MultiConnector` splits that into ranges for its members.
        wrap(plan.connector, "get_num_new_matched_tokens", self._match_unless_bad)
        call_before(plan.connector, "update_state_after_alloc", _note_loaded_tokens)
        call_after(plan.connector, "reset_cache", self._forget_if_emptied)
        discard_stores_of_evicted_blocks(plan.connector, pool)

    def refuse_loads(self, request: Request, from_token: int) -> None:
        """Refuse all its loads, and any other load that has its blocks from `from_token` on."""
        _MUST_NOT_LOAD.set(request, True)
        if self._has_store:
            for block_hash in request.block_hashes[from_token // self._hash_block_size :]:
                self._bad_hashes[block_hash] = None
            while len(self._bad_hashes) > MOST_BAD_HASHES:
                self._bad_hashes.popitem(last=False)

    def refuse_stores(self, request: Request) -> None:
        """An `OffloadingConnector` stores a request's last blocks even if it ends with an error."""
        for offloading in self._offloading:
            stop_offloading(offloading, request.request_id)

    def _match_unless_bad(
        self,
        match: Callable[[Request, int], tuple[int | None, bool]],
        request: Request,
        num_computed_tokens: int,
    ) -> tuple[int | None, bool]:
        # Ask in any case, because connectors also track a request through this call. They allow
        # for an offer that is not taken, as happens in a `MultiConnector`.
        num_tokens, is_async = match(request, num_computed_tokens)
        if num_tokens and (
            _MUST_NOT_LOAD.is_set(request)
            or self._has_bad_hash(request, num_computed_tokens, num_computed_tokens + num_tokens)
        ):
            return 0, False
        return num_tokens, is_async

    def _forget_if_emptied(self, was_emptied: bool | None) -> None:
        if was_emptied:
            self._bad_hashes.clear()

    def _has_bad_hash(self, request: Request, start: int, end: int) -> bool:
        size = self._hash_block_size
        hashes = request.block_hashes[start // size : -(-end // size)]
        return not self._bad_hashes.keys().isdisjoint(hashes)


def _note_loaded_tokens(request: Request, blocks: object, num_external_tokens: int) -> None:
    # After an asynchronous load, vLLM calls this once more, with no tokens.
    if num_external_tokens or not request.num_computed_tokens:
        LOADED_TOKENS.set(request, num_external_tokens)
