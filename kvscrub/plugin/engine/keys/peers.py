"""Keeps a decode server from caching, as its own, KV that a prefill server's other weights made.

The prefill server names its weights in the `kv_transfer_params`, which a router passes on. If they
are not known to be the decode server's, their name goes into the request's key. Only requests that
have come from the same weights can then hit its blocks. The same holds where a prefill server reads
a decode server's KV for the next turn.

A name is `layout/digest/checkpoint`. A digest depends on how the ranks split the weights, so two
servers with different layouts compare the checkpoints from which they have started.
"""

import secrets

from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat.protocols import Request
from kvscrub.plugin.compat.weights import identity_of_checkpoint
from kvscrub.plugin.engine.keys.hashes import key_of
from kvscrub.plugin.engine.keys.versions import Versions, key_from, short_name

PARAMETER = "kvscrub_weights"


class PeerWeights:
    def __init__(self, config: VllmConfig, versions: Versions) -> None:
        self._versions, self._checkpoint = versions, identity_of_checkpoint(config)
        parallel = config.parallel_config
        self._layout = f"{parallel.tensor_parallel_size}x{parallel.pipeline_parallel_size}"

    def describe(self, request: Request) -> dict[str, str]:
        """Return what to add to the parameters with which a peer will read the request's KV."""
        digest, checkpoint = self._own_names(request)
        if key_of(request) == self._versions.key_for(request.lora_request):
            return {PARAMETER: f"{self._layout}/{digest}/{checkpoint}"}
        # Some of its KV is from other weights. With no layout, no peer takes this for its own.
        return {PARAMETER: short_name(f"{digest} {key_of(request)}")}

    def key_with_peer(self, request: Request, own_key: int) -> int | None:
        """Return None if the request must share no blocks."""
        if not isinstance(transfer := request.kv_transfer_params, dict):
            return own_key
        if theirs := transfer.get(PARAMETER):
            is_same = self._is_own(str(theirs), request)
            return own_key if is_same else key_from(f"{own_key} {theirs!r}")
        # Nothing shows when a peer that sends no name is updated, rolled back or replaced.
        return None if transfer.get("do_remote_prefill") else own_key

    def _is_own(self, name: str, request: Request) -> bool:
        layout, digest, checkpoint, *_ = *name.split("/"), "", ""
        own_digest, own_checkpoint = self._own_names(request)
        if layout == self._layout:
            return digest == own_digest
        return bool(checkpoint) and checkpoint == own_checkpoint

    def _own_names(self, request: Request) -> tuple[str, str]:
        """Return the digest, and the checkpoint's name or an empty one after an update."""
        digests = self._versions.digests_for(request.lora_request) or secrets.token_hex(16)
        checkpoint = self._versions.name_if_not_updated(self._checkpoint, request.lora_request)
        return short_name(digests), short_name(checkpoint) if checkpoint else ""
