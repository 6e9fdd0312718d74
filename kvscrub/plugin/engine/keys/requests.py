"""Gives each request the key of the weights that it will run with.

A request that has begun when the weights change holds KV of both versions. It keeps its blocks, and
gets a random key, so nothing that it caches from then on can be hit, not even after a roll-back. So
does a request that arrives while the weights are not known, here or on its prefill server.
"""

import secrets
from collections.abc import Callable, Iterable

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import EngineCore, LoRARequest, Request
from kvscrub.plugin.engine.keys.encoder import EncoderOutputs
from kvscrub.plugin.engine.keys.hashes import KEY_BITS, key_of, set_key
from kvscrub.plugin.engine.keys.peers import PeerWeights
from kvscrub.plugin.engine.keys.versions import Versions
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.log import logger
from kvscrub.plugin.patching import Attachment

_ASKS_PEER_TO_READ = ("do_remote_prefill", "do_remote_decode")
_IS_PRIVATE: Attachment[bool] = Attachment("is_private")
"""Whether the request's key is a random one."""


def has_anything_to_key(engine: EngineCore) -> bool:
    config = engine.vllm_config
    return bool(
        require(config, "cache_config.enable_prefix_caching")
        or engine.scheduler.get_kv_connector()
        or config.model_config.is_multimodal_model
    )


class RequestKeys:
    def __init__(self, engine: EngineCore, transfers: TransferRules) -> None:
        self._engine, self._scheduler, self._transfers = engine, engine.scheduler, transfers
        self._manager = engine.scheduler.kv_cache_manager
        self.versions = Versions(engine, transfers.plan.has_lasting_store)
        self._encoder = EncoderOutputs(engine, self.versions)
        self._peers = PeerWeights(engine.vllm_config, self.versions)
        self._hash_block_size = self._manager.block_pool.hash_block_size
        self._has_adapters = require(engine.vllm_config, "lora_config") is not None
        self.looks_at_every_step = bool(
            self._has_adapters or self.versions.has_other_ranks or self.versions.write_flag
        )
        """If not, `before_step` has work only while the weights are stale."""
        self._has_arrivals = False
        """Whether the ranks under `external_launcher` must agree before the next step."""
        self._has_stepped_while_stale = False

    def note_request(self, request: Request) -> None:
        """Call this before the scheduler has the request, and so before a connector sees it."""
        versions, adapter = self.versions, request.lora_request
        versions.look_at_write_flag()
        if adapter:
            versions.look_at_files([adapter])
            if versions.key_for(adapter) is None:
                versions.mark_stale(adapter.lora_int_id)
        versions.are_weights_stale |= versions.weights is None
        if versions.has_other_ranks:
            self._has_arrivals = True
        elif self._is_anything_stale() and not self._engine.is_scheduler_paused():
            self._read_and_rekey(request)
        key = self._key_for(request)
        self._set_key(request, key)
        self._encoder.rename_items(request)
        if key is None:
            self._transfers.store_keys.keep_out(request)

    def before_step(self) -> None:
        """Only a new request is a point at which all ranks of `external_launcher` can agree."""
        versions, requests = self.versions, self._scheduler.requests
        versions.look_at_write_flag()
        # vLLM may evict an adapter to admit a request, and then read it again from newer files.
        has_waiting = len(requests) > len(self._scheduler.running)
        if self._has_adapters and has_waiting and versions.is_look_at_files_due():
            versions.look_at_files(_adapters_of(requests.values()).values())
        if not (self._has_arrivals or self._is_anything_stale()) or not self._may_compute():
            return
        if not versions.has_other_ranks:
            self._read_and_rekey(None)
        elif self._has_arrivals:
            self._has_arrivals = False
            has_stepped = versions.agree_on_what_is_stale(self._has_stepped_while_stale)
            self._has_stepped_while_stale = False
            if self._is_anything_stale():
                self._read_and_rekey(None, has_stepped)
        else:
            self._has_stepped_while_stale = True

    def connector_finished(
        self, original: Callable[[Request], tuple[bool, object]], request: Request
    ) -> tuple[bool, object]:
        """Wraps the scheduler's call that returns the `kv_transfer_params` for a peer."""
        keeps_blocks, for_peer = original(request)
        if isinstance(for_peer, dict) and any(map(for_peer.get, _ASKS_PEER_TO_READ)):
            for_peer = for_peer | self._peers.describe(request)
        return keeps_blocks, for_peer

    def _may_compute(self) -> bool:
        """Whether the step can run the model. One that cannot may come during an update."""
        scheduler = self._scheduler
        if not self._engine.is_scheduler_paused():
            return scheduler.has_unfinished_requests()
        return bool(scheduler.running) and require(scheduler, "pause_state.name") != "PAUSED_ALL"

    def _is_anything_stale(self) -> bool:
        return self.versions.are_weights_stale or bool(self.versions.stale_adapters)

    def _read_and_rekey(self, new: Request | None, has_stepped: bool = False) -> None:
        """Find out what has changed, and give the unfinished requests the keys that follow."""
        if self._engine.model_executor.is_sleeping:
            return
        versions, before = self.versions, self.versions.weights
        requests = [one for one in self._scheduler.requests.values() if not one.is_finished()]
        are_weights_new = False
        if versions.are_weights_stale:
            is_needed = bool(
                new or versions.has_other_ranks or not all(map(self._has_final_key, requests))
            )
            # An update can come in hundreds of calls, with steps in between. To read after each
            # would stall the running requests, so the weights count as unknown meanwhile.
            if is_needed and not (self._scheduler.running and versions.may_be_updating()):
                are_weights_new = versions.read_weights()
            elif before is None and not new:
                # They are unknown already, so no key changes. Try again only for a waiting request.
                versions.are_weights_stale = is_needed
                return
            else:
                versions.mark_weights_unknown()
                are_weights_new = True
        in_use = _adapters_of([*requests, new] if new else requests)
        is_adapter_new = versions.read_adapters(in_use)
        if are_weights_new or is_adapter_new:
            self._encoder.note_update()
            if has_stepped:
                versions.retire_keys()
        if are_weights_new and versions.has_unread_weights():
            self._transfers.store_keys.may_have_missed_update = True
        if are_weights_new and before is not None:
            logger.debug("kvscrub: the weights have changed, so new requests get another key.")
            self._evict_all_for_routers()
        if are_weights_new and self._has_nothing_to_hit(requests):
            versions.return_to_stock_hashes()
        for request in requests:
            self._update_key(request, are_weights_new or is_adapter_new)

    def _has_nothing_to_hit(self, requests: list[Request]) -> bool:
        """This holds after `reset_prefix_cache` or a sleep, unless a connector keeps a store."""
        return not (
            self._transfers.plan.with_own_cache
            or any(map(self._has_begun, requests))
            or len(require(self._manager.block_pool, "cached_block_hash_to_block"))
        )

    def _update_key(self, request: Request, is_anything_new: bool) -> None:
        key, is_private = self._key_for(request), _is_private(request)
        has_begun = self._has_begun(request)
        if is_anything_new and not has_begun:
            self._encoder.rename_items(request)
        if key == key_of(request) or (is_private and (has_begun or key is None)):
            return
        self._set_key(request, None if has_begun else key)
        # A connector may have noted the old hashes, or begun to look them up.
        self._transfers.keep_from_stores(request)

    def _key_for(self, request: Request) -> int | None:
        key = self.versions.key_for(request.lora_request)
        return None if key is None else self._peers.key_with_peer(request, key)

    def _has_final_key(self, request: Request) -> bool:
        """Whether no further update can change the request's key."""
        return _is_private(request) and self._has_begun(request)

    def _has_begun(self, request: Request) -> bool:
        """Whether the request has a result here, in a connector or on a prefill server."""
        transfer = request.kv_transfer_params
        return bool(
            request.num_computed_tokens
            or (request.num_preemptions and (self._transfers.plan.outermost or request.mm_features))
            or self._encoder.is_used_by(request)
            or (isinstance(transfer, dict) and transfer.get("do_remote_prefill"))
            or any(self._manager.get_block_ids(request.request_id))
        )

    def _set_key(self, request: Request, key: int | None) -> None:
        if key is None or _is_private(request):
            _IS_PRIVATE.set(request, key is None)
        set_key(request, secrets.randbits(KEY_BITS) if key is None else key, self._hash_block_size)
        is_own = key is not None and key == self.versions.key_for(request.lora_request)
        digests = self.versions.readable_digests_for(request.lora_request) if is_own else None
        self._transfers.store_keys.note_request(request, key_of(request), digests)

    def _evict_all_for_routers(self) -> None:
        """Routers index blocks by their tokens, so they would take the old ones for hits."""
        pool = self._manager.block_pool
        if require(pool, "enable_kv_cache_events"):
            pool.evict_blocks({b.block_id for b in pool.blocks if b.block_hash is not None})


def _is_private(request: Request) -> bool:
    return _IS_PRIVATE.get_or(request, False)


def _adapters_of(requests: Iterable[Request]) -> dict[int, LoRARequest]:
    return {one.lora_request.lora_int_id: one.lora_request for one in requests if one.lora_request}
