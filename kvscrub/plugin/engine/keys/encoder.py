"""Keeps new requests from the outputs that older weights left in the encoder cache."""

import secrets
from dataclasses import replace

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import EngineCore, Request


class EncoderOutputs:
    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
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

    def rename_outdated_items(self, request: Request) -> None:
        """Call this before the request has run. The processor's cache goes by `mm_hash`."""
        if not self._outdated:
            return
        self._outdated.intersection_update(
            require(self._engine.scheduler, "encoder_cache_manager.cached")
        )
        request.mm_features = [
            replace(
                item,  # type: ignore[type-var]
                identifier=item.identifier + self._suffix,
                mm_hash=item.mm_hash or item.identifier,
            )
            if item.identifier in self._outdated
            else item
            for item in request.mm_features
        ]
