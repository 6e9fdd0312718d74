"""A store for vLLM's auxiliary outputs that ends with the engine's process.

With `aux_output_config.object_key_prefix`, vLLM writes each request's outputs to a shared store,
and rewrites its `cache_salt`. The check keeps the prefix, so that a forget meets the rewritten
salt as it does in the user's server, and puts this store in the place of the shared one.
"""

from collections.abc import Sequence
from typing import Any

from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.salts import stores_auxiliary_outputs


def uses_object_store(options: Any) -> bool:
    """`options` is an `EngineArgs` or a `VllmConfig`. vLLM has such a store from 0.36."""
    prefix = probes.OBJECT_KEY_PREFIX.read(probes.AUXILIARY_OUTPUTS.read(options))
    return prefix is not None and stores_auxiliary_outputs(options)


class PrivateObjectStore:
    """Implements vLLM's `AuxObjectStore`."""

    def __init__(self) -> None:
        self._objects: dict[str, bytes] = {}

    @classmethod
    def create(cls) -> "PrivateObjectStore":
        return cls()

    def put_batch(self, keys: Sequence[str], values: Sequence[bytes]) -> None:
        for key, value in zip(keys, values, strict=True):
            self._objects.setdefault(key, value)

    def get(self, key: str) -> bytes | None:
        return self._objects.get(key)

    def remove_prefix(self, prefix: str) -> None:
        self.remove([key for key in self._objects if key.startswith(prefix)])

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._objects.pop(key, None)

    def close(self) -> None:
        self._objects.clear()
