"""Keeps new requests from the outputs that older weights left in the encoder cache.

That includes the store of an encoder-cache connector, if this engine both fills and reads it.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.media_caches import has_own_encoder_store, is_encoded_elsewhere
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.engine.keys.versions import Versions
from kvscrub.plugin.patching import Attachment

_SUFFIX: Attachment[str] = Attachment("suffix_of_items")
"""Kept on a request. It stands for the weights in the names that the store has for its items."""


class EncoderOutputs:
    def __init__(self, engine: EngineCore, versions: Versions) -> None:
        self._engine, self._versions = engine, versions
        self._has_store = has_own_encoder_store(engine.vllm_config)
        self._outdated: set[str] = set()
        """The items that were in the cache at the last update, which could not empty it."""
        self._suffix = ""

    def note_update(self) -> None:
        """vLLM can only empty the whole cache, and that would break a request that is using it."""
        scheduler = self._engine.scheduler
        if not self._engine.vllm_config.model_config.is_multimodal_model:
            return
        if any(request.mm_features for request in scheduler.requests.values()):
            self._outdated = set(require(scheduler, "encoder_cache_manager.cached"))
            self._suffix = f"-{secrets.token_hex(8)}"
        else:
            self._outdated = set()
            require(scheduler, "reset_encoder_cache")()
            require(self._engine, "model_executor.reset_encoder_cache")()

    def is_used_by(self, request: Request) -> bool:
        """A waiting request can already hold an entry."""
        held_by = require(self._engine.scheduler, "encoder_cache_manager.get_cached_input_ids")
        return bool(request.mm_features and held_by(request))

    def rename_items(self, request: Request) -> None:
        """Call this before the request has run."""
        if not request.mm_features:
            return
        if self._has_store and not is_encoded_elsewhere(request):
            earlier, suffix = _SUFFIX.get_or(request, ""), f"-{self._name_of_weights(request)}"
            _SUFFIX.set(request, suffix)
            _rename(request, lambda name: name.removesuffix(earlier) + suffix)
        elif self._outdated:
            cached = require(self._engine.scheduler, "encoder_cache_manager.cached")
            self._outdated.intersection_update(cached)
            _rename(request, lambda name: name + self._suffix if name in self._outdated else name)

    def _name_of_weights(self, request: Request) -> str:
        adapter = request.lora_request
        if not self._versions.digests_for(adapter):
            return secrets.token_hex(16)
        return f"{self._versions.lasting_key_for(adapter):064x}"[:32]


def _rename(request: Request, new_name: Callable[[str], str]) -> None:
    """The processor's cache goes by `mm_hash`, which must stay."""
    request.mm_features = [
        replace(
            item,  # type: ignore[type-var]
            identifier=new_name(item.identifier),
            mm_hash=item.mm_hash or item.identifier,
        )
        for item in request.mm_features
    ]
