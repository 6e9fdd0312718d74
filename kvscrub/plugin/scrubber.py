"""One worker's zeroer, from start-up to shutdown."""

from typing import Any

import torch

from kvscrub.adapters.errors import UnsafeLayoutError, UnsupportedDeviceError
from kvscrub.adapters.hooks import MissingHookError, require
from kvscrub.adapters.runner import GroupViews, Runner, RunnerZeroer
from kvscrub.adapters.selection import create_zeroer, select_backend
from kvscrub.plugin import releases
from kvscrub.plugin.limits import worker_limits
from kvscrub.plugin.releases import graph_guard
from kvscrub.plugin.settings import Settings
from kvscrub.plugin.status import WorkerStatus


class Scrubber:
    """`prepare` changes nothing in vLLM. The engine then calls `start` or `stand_by`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limits: list[str] = []
        self._zeroer: RunnerZeroer | None = None
        self._is_started = False
        self._guards_graphs = False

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

    def stand_by(self, limits: list[str]) -> None:
        """Leave vLLM as it is, because of `limits` or because there is no cache."""
        self.close()
        self._limits = limits

    def close(self) -> None:
        if self._zeroer is not None:
            self._zeroer.close()
            self._zeroer = None

    def status(self, rank: int) -> WorkerStatus:
        zeroer = self._zeroer
        # Before the start, any limit makes the engine hold back altogether.
        limits = list(zeroer.limits if zeroer and self._is_started else self._limits)
        details = zeroer.details if zeroer else {}
        return WorkerStatus(
            rank=rank,
            mode=self._settings.mode.value,
            protected=not limits,
            limits=limits,
            backend=zeroer.backend if zeroer else None,
            details=details | {"graph_guard": "on"} if self._guards_graphs else details,
            bytes_per_block=zeroer.bytes_per_block if zeroer else 0,
            blocks_cleared=zeroer.blocks_cleared if zeroer else 0,
            bytes_cleared=zeroer.bytes_cleared if zeroer else 0,
        )

    def _build(self, runner: Runner, device: torch.device, num_blocks: int) -> RunnerZeroer:
        self.close()
        settings = self._settings
        backend = select_backend(device, settings.backend).backend
        self._zeroer = runner.create_zeroer(num_blocks, backend, settings.vendor)
        self._zeroer.warmup(num_blocks)
        return self._zeroer


def _require_whole_blocks(groups: list[GroupViews], num_blocks: int) -> None:
    """A wrong count of rows per block would clear other requests' blocks, so prove it."""
    for group in groups:
        for name, views in group.items():
            for view in views:
                rows = view.tensor.shape[view.block_dim]
                if divmod(rows, num_blocks) != (view.rows_per_block, 0):
                    raise UnsafeLayoutError(
                        f"the {rows} rows of {name} are not {num_blocks} blocks of "
                        f"{view.rows_per_block} rows"
                    )
