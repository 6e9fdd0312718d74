"""Takes a reset and retention to the LMCache inside a worker.

A forget has nothing to do here, because such an LMCache is shown no request with a salt. The
engine itself calls LMCache's server, and only asks a worker which server is its own.
"""

import threading
import time
import weakref
from collections.abc import Hashable

import torch

from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.plugin.compat.connector_lmcache import LocalBackend, local_backends
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.log import logger
from kvscrub.plugin.worker.offload import member_at

_SWEEPS_PER_RETENTION = 10
_LEAST_SECONDS_BETWEEN_SWEEPS = 0.25


def id_in_lmcache(wrapper: WorkerWrapperBase, index: int) -> int:
    return int(require(member_at(index), "worker_adapter.instance_id"))


def empty_lmcache(wrapper: WorkerWrapperBase, index: int) -> bool:
    try:
        backends, are_all = local_backends(member_at(index))
        emptied = [backend.empty() for backend in backends]
    except (MissingHookError, OSError) as error:
        _warn("empty LMCache", error)
        return False
    return are_all and all(emptied)


def expire_lmcache(wrapper: WorkerWrapperBase, index: int, seconds: float) -> None:
    """LMCache keeps no times, so a thread notes when it first sees each chunk."""
    try:
        sweepers = [_Sweeper(one, seconds) for one in local_backends(member_at(index))[0]]
    except MissingHookError as error:
        _warn("apply the retention to LMCache", error)
        return
    has_ended = threading.Event()
    weakref.finalize(wrapper, has_ended.set)
    period = max(seconds / _SWEEPS_PER_RETENTION, _LEAST_SECONDS_BETWEEN_SWEEPS)

    # LMCache may have allocated its memory in inference mode, which each thread must enter.
    @torch.inference_mode()
    def sweep_until_the_end() -> None:
        while not has_ended.wait(period):
            for sweeper in sweepers:
                sweeper.sweep()

    threading.Thread(target=sweep_until_the_end, name="kvscrub_sweep_lmcache", daemon=True).start()


class _Sweeper:
    def __init__(self, backend: LocalBackend, seconds: float) -> None:
        self._backend, self._seconds = backend, seconds
        self._last_sweep = time.monotonic()
        self._stored_at: dict[int, tuple[Hashable, float]] = {}
        """By the key's identity, so that a chunk which is stored again gets a new time."""

    def sweep(self) -> None:
        """A new chunk counts as stored at the sweep before, so it can expire a little early."""
        known, since, self._last_sweep = self._stored_at, self._last_sweep, time.monotonic()
        keys = self._backend.keys()
        self._stored_at = {id(key): known.get(id(key), (key, since)) for key in keys}
        for key, stored_at in self._stored_at.values():
            if stored_at <= self._last_sweep - self._seconds:
                try:
                    self._backend.delete(key)
                except (MissingHookError, OSError) as error:
                    _warn("delete an expired chunk of LMCache's", error)


def _warn(action: str, error: Exception) -> None:
    cause = f"it has no {error.hook}" if isinstance(error, MissingHookError) else error
    logger.warning("kvscrub could not %s: %s.", action, cause)
