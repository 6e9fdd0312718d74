"""Keeps a decode server from caching, as its own, KV that a prefill server's other weights made.

The prefill server names its weights in the `kv_transfer_params`, which a router passes on. If they
are not the decode server's, their name goes into the request's key. Only requests that have come
from the same weights can then hit its blocks. The same holds where a prefill server reads a decode
server's KV for the next turn.
"""

import secrets

from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat.protocols import Request
from kvscrub.plugin.engine.keys.hashes import key_of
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

    def describe(self, request: Request) -> dict[str, str]:
        """Return what to add to the parameters with which a peer will read the request's KV."""
        if key_of(request) == self._versions.key_for(request.lora_request):
            return {PARAMETER: f"{self._layout}/{self._own_name(request)}"}
        # Some of its KV is from other weights. With no layout, no peer takes this for its own.
        return {PARAMETER: _short_name(f"{self._own_name(request)} {key_of(request)}")}

    def key_with_peer(self, request: Request, own_key: int) -> int:
        transfer = request.kv_transfer_params
        if not (isinstance(transfer, dict) and (theirs := transfer.get(PARAMETER))):
            return own_key
        layout, _, name = str(theirs).partition("/")
        if layout == self._layout:
            is_same = name == self._own_name(request)
        else:
            is_same = bool(name) and self._have_both_kept_first_weights(request, layout, name)
        return own_key if is_same else key_from(f"{own_key} {theirs!r}")

    def _have_both_kept_first_weights(self, request: Request, layout: str, name: str) -> bool:
        """A digest depends on how the ranks split the weights, so another layout's cannot be
        compared. Assume that both sides started alike, and remember the first name that comes."""
        adapter = request.lora_request
        peer, weights = key_from(repr((layout, adapter and adapter.lora_name))), key_from(name)
        if len(self._first_seen) < _MOST_REMEMBERED:
            self._first_seen.setdefault(peer, weights)
        return self._first_seen.get(peer) == weights and self._versions.is_unchanged(adapter)

    def _own_name(self, request: Request) -> str:
        digests = self._versions.digests_for(request.lora_request)
        return _short_name(digests) if digests else secrets.token_hex(16)


def _short_name(text: str) -> str:
    return f"{key_from(text):064x}"[:32]
