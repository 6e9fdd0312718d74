"""One worker's zeroer, from start-up to shutdown."""

import weakref
from functools import partial
from typing import Any

import torch

from kvscrub.adapters.errors import InvalidValueError, UnsafeLayoutError, UnsupportedDeviceError
from kvscrub.adapters.selection import create_zeroer, select_backend
from kvscrub.integration.hooks import MissingHookError, require
from kvscrub.integration.runner import GroupViews, RunnerAdapter
from kvscrub.integration.zeroer import Cleared, RunnerZeroer
from kvscrub.plugin import releases
from kvscrub.plugin.idle_cache import IdleCache
from kvscrub.plugin.limits import CONNECTOR, worker_limits
from kvscrub.plugin.releases import graph_guard
from kvscrub.plugin.settings import Mode, Settings
from kvscrub.plugin.status import WorkerStatus, nothing_cleared


class Scrubber:
    """`prepare` changes nothing in vLLM. The engine then calls `start` or `stand_by`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limits: list[str] = []
        self._zeroer: RunnerZeroer | None = None
        self._is_started = False
        self._guards_graphs = False
        self._planned_blocks = self._num_blocks = 0
        self.idle_cache: IdleCache | None = None

    @property
    def needs_groups(self) -> bool:
        return self._zeroer is not None and self._zeroer.needs_groups

    def prepare(self, wrapper: Any, kv_cache_config: Any) -> None:
        """Build the zeroer, or find out why it must not run.

        This comes before vLLM's warm-up, after which vLLM takes any compilation for a fault.
        """
        num_blocks = kv_cache_config.num_blocks
        if not kv_cache_config.kv_cache_tensors:
            # A pipeline stage without a cache is sent the ids all the same.
            self._zeroer = RunnerZeroer([create_zeroer(None, num_blocks, self._settings.backend)])
            return
        self._planned_blocks = num_blocks
        runner = require(wrapper, "worker.model_runner")
        adapted = releases.adapt(runner)
        self._limits = worker_limits(wrapper.vllm_config, kv_cache_config) or adapted.limits()
        if self._limits:
            return
        try:
            _require_whole_blocks(adapted.cache_views(), num_blocks)
            self._build(adapted, runner.device, num_blocks)
        except (UnsafeLayoutError, UnsupportedDeviceError) as error:
            self._limits = [str(error)]

    def start(self, worker: Any, num_blocks: int) -> None:
        """Take over the runner's zeroing, for a cache that now has its final size."""
        zeroer = self._zeroer
        if zeroer is None:
            raise MissingHookError("call of WorkerWrapperBase.initialize_from_config")
        runner = worker.model_runner
        adapted = releases.adapt(runner)
        if zeroer.num_blocks != num_blocks:
            # An extensible cache has memory behind fewer blocks than it reserved.
            zeroer = self._build(adapted, runner.device, num_blocks)
        adapted.install(zeroer)
        self._guards_graphs = graph_guard.is_needed(runner)
        if self._guards_graphs:
            graph_guard.install(worker)
        self._is_started = True
        self._serve_operators(worker, num_blocks)
        if self._settings.mode is Mode.FREE:
            # vLLM's warm-up has written to blocks that no request will free.
            zeroer.clear_all()

    def stand_by(self, worker: Any, limits: list[str], num_blocks: int) -> None:
        """Leave vLLM's steps as they are, because of `limits` or because there is no cache."""
        self.close()
        self._limits = limits
        self._serve_operators(worker, num_blocks)

    def close(self) -> None:
        if self._zeroer is not None:
            self._zeroer.close()
            self._zeroer = None

    def status(self, rank: int) -> WorkerStatus:
        # One that was built while holding back serves no step.
        zeroer = None if self._limits else self._zeroer
        # Before the start, any limit makes the engine hold back altogether.
        limits = list(zeroer.limits if zeroer and self._is_started else self._limits)
        details = zeroer.details if zeroer else {}
        counts = self._counts()
        return WorkerStatus(
            rank=rank,
            mode=self._settings.mode.value,
            protected=not limits,
            limits=limits,
            backend=zeroer.backend if zeroer else None,
            details=details | {"graph_guard": "on"} if self._guards_graphs else details,
            bytes_per_block=zeroer.bytes_per_block if zeroer else 0,
            blocks_cleared=sum(count["blocks"] for count in counts.values()),
            bytes_cleared=sum(count["bytes"] for count in counts.values()),
            cleared_by_cause=counts,
        )

    def _counts(self) -> dict[str, Cleared]:
        counts = nothing_cleared()
        if self._zeroer is not None:
            counts["allocate"].update(self._zeroer.cleared_as_new)
            counts["free"].update(self._zeroer.cleared_as_freed)
        if self.idle_cache is not None:
            counts["reset"].update(self.idle_cache.cleared_by_reset)
        return counts

    def _serve_operators(self, worker: Any, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        # A cycle would keep the cache until a garbage collection.
        get_zeroer = partial(Scrubber._zeroer_for_idle_cache, weakref.proxy(self))
        self.idle_cache = IdleCache(worker, get_zeroer)
        # On the instance, since vLLM refuses a worker extension whose names the class has too.
        if not hasattr(worker, "clear_kv_cache"):
            worker.clear_kv_cache = self.idle_cache.clear_all

    def _zeroer_for_idle_cache(self, worker: Any) -> RunnerZeroer | None:
        _refuse([limit for limit in self._limits if limit != CONNECTOR])
        if not self._planned_blocks:
            return None
        if self._zeroer is not None:
            return self._zeroer
        adapted = releases.adapt(worker.model_runner)
        _refuse(adapted.limits())
        # An extensible cache has by now either kept the shapes that it planned, or shrunk them.
        _require_whole_blocks(adapted.cache_views(), self._planned_blocks, self._num_blocks)
        with releases.compiling_on_purpose():
            return self._build(adapted, worker.model_runner.device, self._num_blocks)

    def _build(self, runner: RunnerAdapter, device: torch.device, num_blocks: int) -> RunnerZeroer:
        self.close()
        settings = self._settings
        backend = select_backend(device, settings.backend).backend
        self._zeroer = runner.create_zeroer(num_blocks, backend, settings.vendor)
        self._zeroer.warmup(num_blocks)
        return self._zeroer


def _refuse(limits: list[str]) -> None:
    if limits:
        raise InvalidValueError("; ".join(limits))


def _require_whole_blocks(groups: list[GroupViews], *block_counts: int) -> None:
    """A wrong count of rows per block would clear other requests' blocks, so prove it."""
    for group in groups:
        for name, views in group.items():
            for view in views:
                rows = view.tensor.shape[view.block_dim]
                if all(divmod(rows, count) != (view.rows_per_block, 0) for count in block_counts):
                    raise UnsafeLayoutError(
                        f"the {rows} rows of {name} are not {block_counts[0]} blocks of "
                        f"{view.rows_per_block} rows"
                    )
