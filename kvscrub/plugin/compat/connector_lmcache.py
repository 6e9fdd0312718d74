"""The parts of an LMCache inside vLLM's processes that its connector has no call for."""

from collections.abc import Hashable
from typing import Any

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import KVConnector

_LOCKS_AND_INDEXES = {
    "LocalCPUBackend": ("cpu_lock", "hot_cache"),
    "LocalDiskBackend": ("disk_lock", "dict"),
}


class LocalBackend:
    """LMCache's host memory or its local disk. Any thread may use it."""

    def __init__(self, name: str, backend: Any) -> None:  # noqa: ANN401
        self._backend, self._is_disk = backend, name == "LocalDiskBackend"
        self._lock, self._chunks = (require(backend, one) for one in _LOCKS_AND_INDEXES[name])

    def keys(self) -> list[Hashable]:
        with self._lock:
            return list(self._chunks)

    def delete(self, key: Hashable) -> None:
        """A chunk that a transfer is using stays. The lock keeps a transfer from starting."""
        with self._lock:
            if (chunk := self._chunks.get(key)) is None or not require(chunk, "can_evict"):
                return
            # LMCache only returns the memory to its allocator.
            if not self._is_disk:
                require(chunk, "raw_data").zero_()
            self._backend.remove(key, force=False)  # With `force`, it would take the lock itself.
            self._backend.cache_policy.update_on_force_evict(key)

    def empty(self) -> bool:
        """Return whether nothing is left."""
        is_writing = self._is_disk and bool(require(self._backend, "disk_worker.put_tasks"))
        for key in self.keys():
            self.delete(key)
        return not (is_writing or self._chunks)


def local_backends(connector: KVConnector) -> tuple[list[LocalBackend], bool]:
    """Also return whether those are all. A shared backend has other servers' blocks too."""
    storage = require(connector, "_lmcache_engine.lmcache_engine.storage_manager")
    if storage is None:  # With MLA, only the first rank stores.
        return [], True
    backends = require(storage, "storage_backends")
    local = [LocalBackend(name, backends[name]) for name in backends if name in _LOCKS_AND_INDEXES]
    return local, len(local) == len(backends)


def drop_lookup(connector: KVConnector, request_id: str) -> None:
    """LMCache keeps a waiting request's hit, and would load it under a tag that has no chunks."""
    if (client := require(connector, "_lmcache_engine.lookup_client")) is not None:
        client.clear_lookup_status(request_id)
