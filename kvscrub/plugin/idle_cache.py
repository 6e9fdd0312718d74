"""A worker's cache outside any step: clearing it, or looking into it, when the engine asks."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.integration.zeroer import Cleared, RunnerZeroer
from kvscrub.plugin import releases
from kvscrub.plugin.scan import Scan, scan_cache
from kvscrub.plugin.sleep import SleepWatch


class IdleCache:
    def __init__(self, worker: Any, get_zeroer: Callable[[Any], RunnerZeroer | None]) -> None:
        """`get_zeroer(worker)` gives None if there is no cache, and raises if none is safe."""
        self._worker = weakref.proxy(worker)
        self._get_zeroer = get_zeroer
        self._sleep = SleepWatch(worker)
        self.cleared_by_reset = Cleared(blocks=0, bytes=0)

    def why_away(self) -> str | None:
        return self._sleep.why_cache_is_away(self._worker)

    def obstacle(self) -> str | None:
        try:
            self._zeroer()
        except KVScrubError as error:
            return str(error)
        return None

    def clear_all(self) -> None:
        """Zero this worker's whole cache. Pause the engine and drop the prefix hashes first."""
        if zeroer := self._zeroer():
            with self._device_at_rest():
                zeroer.clear_all()
            self.cleared_by_reset["blocks"] += zeroer.num_blocks
            self.cleared_by_reset["bytes"] += zeroer.num_blocks * zeroer.bytes_per_block

    def clear_freed(self, block_ids: list[int]) -> bool:
        """Returns False, having touched nothing, while the cache is away."""
        if self.why_away():
            return False
        if zeroer := self._zeroer():
            with self._device_at_rest():
                zeroer.zero_freed_ids(block_ids)
        return True

    @torch.inference_mode()
    def scan(self, rank: int, free: list[int], live: Mapping[int, list[int]]) -> Scan:
        zeroer = self._zeroer()
        if zeroer is None:
            return Scan(rank, [], [], [])
        with self._device_at_rest(), releases.compiling_on_purpose():
            return scan_cache(self._worker.model_runner, zeroer, rank, free, live)

    def _zeroer(self) -> RunnerZeroer | None:
        if away := self.why_away():
            raise InvalidValueError(away)
        return self._get_zeroer(self._worker)

    @contextmanager
    def _device_at_rest(self) -> Iterator[None]:
        """Before, for work on other streams. After, because sleep may unmap the memory next."""
        device = self._worker.model_runner.device
        synchronize = torch.get_device_module(device).synchronize
        synchronize(device)
        yield
        synchronize(device)
