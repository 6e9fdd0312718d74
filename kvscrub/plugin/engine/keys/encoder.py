"""Keeps new requests from the outputs that older weights left in the encoder cache.

That includes the store of an encoder-cache connector, where an item's name covers the weights.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import media_caches, weights
from kvscrub.plugin.compat.protocols import EngineCore, LoRARequest, Request
from kvscrub.plugin.engine.keys.versions import Versions, short_name
from kvscrub.plugin.patching import Attachment

_SUFFIX: Attachment[str] = Attachment("suffix_of_items")
"""Kept on a request. It stands for the weights in the names that the store has for its items."""


class EncoderOutputs:
    def __init__(self, engine: EngineCore, versions: Versions) -> None:
        self._engine, self._versions, config = engine, versions, engine.vllm_config
        self._role = media_caches.encoder_role(config)
        self._is_in_pair = media_caches.is_in_encoder_pair(config)
        if self._is_in_pair:
            self._checkpoint = weights.sample_of_checkpoint(config)
            self._settings = weights.settings_that_change_encoder_outputs(config)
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
        if request.mm_features and self._role:
            self._name_after_weights(request)
        elif request.mm_features and self._outdated:
            self._avoid_outdated_names(request)

    def _name_after_weights(self, request: Request) -> None:
        """A store is never emptied, and other servers with the same weights share it."""
        earlier = _SUFFIX.get_or(request, "")
        # These already cover the weights of the encoder that has published them.
        final = media_caches.names_from_encoder(request) if self._role == "ec_consumer" else []
        _SUFFIX.set(request, suffix := f"-{self._name_of_weights(request.lora_request)}")
        _rename(
            request, lambda name: name if name in final else name.removesuffix(earlier) + suffix
        )

    def _name_of_weights(self, adapter: LoRARequest | None) -> str:
        if (digests := self._versions.digests_for(adapter)) is None:
            return secrets.token_hex(16)
        if not self._is_in_pair:
            return f"{self._versions.key_between_engines(adapter):032x}"[:32]
        # An encoder loads only a part of the model, so the two sides' digests always differ.
        checkpoint = self._versions.name_if_not_updated(self._checkpoint, adapter)
        return short_name(f"{self._settings} {checkpoint or digests}")

    def _avoid_outdated_names(self, request: Request) -> None:
        cached = require(self._engine.scheduler, "encoder_cache_manager.cached")
        self._outdated.intersection_update(cached)
        _rename(request, lambda name: name + self._suffix if name in self._outdated else name)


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
