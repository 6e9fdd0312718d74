"""One worker's zeroer, from start-up to shutdown."""

from typing import Any

from kvscrub.adapters.errors import UnsafeLayoutError, UnsupportedDeviceError
from kvscrub.adapters.selection import create_zeroer, select_backend
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.plugin import releases
from kvscrub.plugin.limits import worker_limits
from kvscrub.plugin.patching import MissingHookError, require
from kvscrub.plugin.settings import Settings
from kvscrub.plugin.status import WorkerStatus


class Scrubber:
    """`prepare` changes nothing in vLLM. The engine then calls `start` or `stand_by`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limits: list[str] = []
        self._zeroer: KVBlockZeroer | None = None
        self._installed: _RunnerZeroer | None = None

    def prepare(self, wrapper: Any, kv_cache_config: Any) -> None:
        """Build the zeroer, or find out why it must not run.

        This comes before vLLM's warm-up, after which vLLM takes any compilation for a fault.
        """
        if not kv_cache_config.kv_cache_tensors:
            # A pipeline stage without a cache is sent the ids all the same.
            self._zeroer = create_zeroer(None, kv_cache_config.num_blocks, self._settings.backend)
            return
        self._limits = worker_limits(wrapper.vllm_config, kv_cache_config)
        if self._limits:
            return
        runner = require(wrapper, "worker.model_runner")
        try:
            select_backend(runner.device, self._settings.backend)
            _require_whole_blocks(releases.cache_views(runner), kv_cache_config.num_blocks)
            self._build(runner, kv_cache_config.num_blocks)
        except (UnsafeLayoutError, UnsupportedDeviceError) as error:
            self._limits = [str(error)]

    def start(self, runner: Any, num_blocks: int) -> None:
        """Take over the runner's zeroing, for a cache that now has its final size."""
        zeroer = self._zeroer
        if zeroer is None:
            raise MissingHookError("call of WorkerWrapperBase.initialize_from_config")
        if zeroer.num_blocks != num_blocks:
            # An extensible cache has memory behind fewer blocks than it reserved.
            zeroer = self._build(runner, num_blocks)
        self._installed = _RunnerZeroer(zeroer)
        releases.replace_zeroer(runner, self._installed)

    def stand_by(self, limits: list[str]) -> None:
        """Leave vLLM as it is, because of `limits` or because there is no cache."""
        self.close()
        self._limits = limits

    def close(self) -> None:
        if self._zeroer is not None:
            self._zeroer.close()
            self._zeroer = None

    def status(self, rank: int) -> WorkerStatus:
        bytes_per_block = self._zeroer.bytes_per_block if self._zeroer else 0
        blocks_cleared = self._installed.blocks_cleared if self._installed else 0
        return WorkerStatus(
            rank=rank,
            mode=self._settings.mode.value,
            protected=not self._limits,
            limits=list(self._limits),
            backend=self._zeroer.backend if self._zeroer else None,
            bytes_per_block=bytes_per_block,
            blocks_cleared=blocks_cleared,
            bytes_cleared=blocks_cleared * bytes_per_block,
        )

    def _build(self, runner: Any, num_blocks: int) -> KVBlockZeroer:
        self.close()
        views = releases.cache_views(runner)
        self._zeroer = create_zeroer(views, num_blocks, self._settings.backend)
        self._zeroer.warmup()
        return self._zeroer


def _require_whole_blocks(groups: list[releases.GroupViews], num_blocks: int) -> None:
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


class _RunnerZeroer:
    """A zeroer in the shape that vLLM's runners expect of their own."""

    # 0.26's warm-up compiles vLLM's own kernel from this, unless it is None.
    _meta = None

    def __init__(self, zeroer: KVBlockZeroer) -> None:
        self._zeroer = zeroer
        self.blocks_cleared = 0

    def zero_block_ids(self, block_ids: list[int]) -> None:
        self._zeroer.zero_block_ids(block_ids)
        self.blocks_cleared += len(block_ids)

    def warmup(self, num_blocks: int) -> None:
        self._zeroer.warmup()
