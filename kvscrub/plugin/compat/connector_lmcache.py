"""Empties an LMCache that runs inside a worker. Its connector has no `reset_cache`."""

from typing import Any

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import KVConnector


def empty_local_backends(connector: KVConnector) -> bool:
    """Delete what LMCache has in host memory and on its local disk. Return whether that was all.

    LMCache keeps what a transfer is using. A shared backend has other servers' blocks too.
    """
    storage = require(connector, "_lmcache_engine.lmcache_engine.storage_manager")
    if storage is None:  # With MLA, only the first rank stores.
        return True
    emptiers = {"LocalCPUBackend": _empty_host_memory, "LocalDiskBackend": _empty_disk}
    emptied = [
        name in emptiers and emptiers[name](backend)
        for name, backend in require(storage, "storage_backends").items()
    ]
    return all(emptied)


def _empty_host_memory(backend: Any) -> bool:  # noqa: ANN401
    with require(backend, "cpu_lock"):
        chunks = list(require(backend, "hot_cache").values())
    for chunk in chunks:
        # `clear` removes just these, and only returns their memory to the allocator.
        if require(chunk, "can_evict"):
            require(chunk, "raw_data").zero_()
    backend.clear()
    return not backend.hot_cache


def _empty_disk(backend: Any) -> bool:  # noqa: ANN401
    """This backend has no `clear`."""
    is_writing = bool(require(backend, "disk_worker.put_tasks"))
    with require(backend, "disk_lock"):
        keys = [key for key, file in require(backend, "dict").items() if require(file, "can_evict")]
    for key in keys:
        backend.remove(key)
    return not (is_writing or backend.dict)
