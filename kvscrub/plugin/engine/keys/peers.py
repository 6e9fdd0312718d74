"""Keeps a decode server from caching, as its own, KV that a prefill server's other weights made.

The prefill server names its weights in the `kv_transfer_params`, which a router passes on. If they
are not the decode server's, their name goes into the request's key. Only requests that have come
from the same weights can then hit its blocks.
"""

import secrets

from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat.protocols import Request
from kvscrub.plugin.engine.keys.versions import Versions, key_from

PARAMETER = "kvscrub_weights"
_MOST_REMEMBERED = 65_536


class PeerWeights:
    def __init__(self, config: VllmConfig, versions: Versions) -> None:
        self._versions = versions
        parallel = config.parallel_config
        self._layout = f"{parallel.tensor_parallel_size}x{parallel.pipeline_parallel_size}"
        self._first_seen: dict[int, int] = {}
        """By the key of a peer's layout and an adapter's name, the key of the first weights."""

    def describe(self, request: Request, has_mixed_weights: bool) -> dict[str, str]:
        """Return what to add to the parameters of a request that this engine has prefilled."""
        name = secrets.token_hex(16) if has_mixed_weights else self._own_name(request)
        return {PARAMETER: f"{self._layout}/{name}"}

    def key_with_prefill(self, request: Request, own_key: int) -> int:
        transfer = request.kv_transfer_params
        if not (isinstance(transfer, dict) and (theirs := transfer.get(PARAMETER))):
            return own_key
        layout, _, name = str(theirs).partition("/")
        is_same = name and self._are_own_weights(request, layout, name)
        return own_key if is_same else key_from(f"{own_key} {theirs!r}")

    def _are_own_weights(self, request: Request, layout: str, name: str) -> bool:
        if layout == self._layout:
            return name == self._own_name(request)
        # A digest depends on how the ranks split the weights, so this one cannot be compared. Two
        # servers are taken to begin with the same weights, and to differ once either has changed.
        adapter = request.lora_request
        peer, weights = key_from(repr((layout, adapter and adapter.lora_name))), key_from(name)
        if len(self._first_seen) < _MOST_REMEMBERED:
            self._first_seen.setdefault(peer, weights)
        return self._first_seen.get(peer) == weights and self._versions.is_unchanged(adapter)

    def _own_name(self, request: Request) -> str:
        digests = self._versions.digests_for(request.lora_request)
        return f"{key_from(digests):064x}"[:32] if digests else secrets.token_hex(16)
