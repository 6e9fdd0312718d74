"""What an engine and its workers keep of a tenant outside the KV cache, and how that is dropped.

That is its images in the encoder cache and in the engine's half of the processor's cache, and its
token ids in the workers' buffers. The front end asks for this after a forget or a reset.
"""

import os
import socket
from collections import OrderedDict
from collections.abc import Callable

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import media_caches
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.engine.ledger import tenant_of_request
from kvscrub.plugin.engine.support import check_workers_can_clear
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.forget import EngineIdentity, Tenant, TenantDataReceipt, timestamp
from kvscrub.plugin.messages.owners import Owners
from kvscrub.plugin.messages.rpc import call_workers

MOST_SALTS = 65_536
# A worker's row can be ahead of the scheduler, by the steps in flight and their drafts.
_MOST_TOKENS_AHEAD = 1024


class SeenSalts:
    """The tenants that have sent a request most recently, in at most 10 MiB."""

    def __init__(self) -> None:
        self._tenants: OrderedDict[Tenant, None] = OrderedDict()
        self._is_complete = True

    def add(self, tenant: Tenant) -> None:
        self._tenants[tenant] = None
        self._tenants.move_to_end(tenant)
        if len(self._tenants) > MOST_SALTS:
            self._tenants.popitem(last=False)
            self._is_complete = False

    def has(self, tenant: Tenant) -> bool | None:
        """Return None for a tenant that may have been pushed out by others."""
        if tenant in self._tenants:
            return True
        return False if self._is_complete else None


class TenantData:
    def __init__(self, engine: EngineCore) -> None:
        self._engine, self._started_at = engine, timestamp()
        self.seen = SeenSalts()
        self._encoded, self._received = Owners(), Owners()
        self._longest = 0
        """The most tokens of any request that has left its row since the rows were last zeroed."""

    def note_request(self, request: Request) -> None:
        if tenant := tenant_of_request(request):
            self.seen.add(tenant)

    def release_inputs(self, original: Callable[[Request], None], request: Request) -> None:
        """Wraps the encoder cache's `free`, which every request passes as it ends or is preempted.

        A tenant is forgotten only when it has no unfinished request, so this is early enough.
        """
        self._longest = max(self._longest, request.num_tokens)
        if (features := require(request, "mm_features")) and (tenant := tenant_of_request(request)):
            if media_caches.keeps_encoder_outputs(manager := self._encoder_cache()):
                keys = (one.identifier for one in features)
                self._encoded.add(tenant, keys, require(manager, "cached"))
            if (cache := self._receiver_cache()) is not None:
                keys = (one.mm_hash or one.identifier for one in features)
                self._received.add(tenant, keys, media_caches.cached_keys(cache))
        original(request)

    def drop(self, tenant: Tenant | None) -> TenantDataReceipt | str:
        """With None, a reset has already emptied the encoder cache."""
        engine, manager = self._engine, self._encoder_cache()
        if reason := check_workers_can_clear(engine):
            return reason
        encoder_keys, not_reached = [], []
        if tenant and media_caches.is_vllms_encoder_cache(manager):
            # What another request is using stays. That request has sent the same image itself.
            encoder_keys = media_caches.evict_encoder_outputs(
                manager, self._encoded.keys_of(tenant)
            )
            self._encoded.remove(encoder_keys)
        elif tenant and self._encoded.keys_of(tenant):
            not_reached.append(f"the encoder cache, which is a {type(manager).__name__}")
        if (self._longest or encoder_keys) and not self._drop_in_workers(encoder_keys):
            not_reached.append("the token ids and encoder outputs in the workers' buffers")
        if _keeps_answers_for_drafts(engine):
            not_reached.append("the token ids in the cache of suffix decoding")
        return TenantDataReceipt(
            identity=EngineIdentity(
                engine=engine.vllm_config.parallel_config.data_parallel_index,
                host=socket.gethostname(),
                pid=os.getpid(),
                started_at=self._started_at,
            ),
            salt_seen=self.seen.has(tenant) if tenant else None,
            media_keys=self._received.keys_of(tenant) if tenant else [],
            not_reached=not_reached,
        )

    def drop_received_media(self, keys: list[str] | None, keep: list[str]) -> None:
        """This runs on the input thread, which owns that cache, in order with the requests."""
        if (cache := self._receiver_cache()) is not None:
            chosen = media_caches.cached_keys(cache) if keys is None else keys
            media_caches.drop_from_processor_cache(cache, set(chosen).difference(keep))

    def _drop_in_workers(self, encoder_keys: list[str]) -> bool:
        requests = self._engine.scheduler.requests
        unfinished = [name for name, request in requests.items() if not request.is_finished()]
        width = self._longest + _MOST_TOKENS_AHEAD
        call = worker_calls.drop_tenant_data
        if is_done := all(call_workers(self._engine, call, unfinished, width, encoder_keys)):
            self._longest = 0
        return is_done

    def _encoder_cache(self) -> object:
        return require(self._engine.scheduler, "encoder_cache_manager")

    def _receiver_cache(self) -> object:
        """The engine creates it after its scheduler."""
        return require(self._engine, "mm_receiver_cache")


def _keeps_answers_for_drafts(engine: EngineCore) -> bool:
    drafts = engine.vllm_config.speculative_config
    is_suffix = drafts is not None and require(drafts, "method") == "suffix"
    return is_suffix and require(drafts, "suffix_decoding_max_cached_requests") != 0
