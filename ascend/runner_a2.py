"""vllm-ascend on an A2 or later, where attention and recurrent state overlay each other."""

import logging
from collections.abc import Mapping
from typing import Any

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.layout import Layout, plan_layout
from kvscrub.adapters.ranges import concatenate, count_bytes, ranges_of
from kvscrub.adapters.runner import Cleared, GroupViews, RunnerZeroer
from kvscrub.adapters.selection import create_zeroer
from kvscrub.adapters.views import CacheView
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.ascend import releases
from kvscrub.ascend.runner import AscendRunner
from kvscrub.ascend.scales import Scales
from kvscrub.ascend.triton_kernel import TritonKernel

logger = logging.getLogger("vllm.kvscrub")


class RunnerA2(AscendRunner):
    def create_zeroer(
        self, num_blocks: int, backend: str, settings: Mapping[str, str]
    ) -> RunnerZeroer:
        views = self.cache_views()
        stock = self._stock_zeroer()
        scales = Scales(stock) if hasattr(stock, "delegate") else None
        layout = plan_layout(views, num_blocks)
        self._require_static_data_survives(views, layout, scales)

        whole = create_zeroer(views, num_blocks, backend)
        use_triton = backend == "ascend" and _has_triton()
        kernels = _usable_kernels(stock.delegate if scales else stock, layout) if use_triton else []
        rest = create_zeroer(_left_by(kernels, layout), num_blocks, backend) if kernels else whole
        return _ZeroerA2(whole, rest, kernels, scales)

    def install(self, zeroer: RunnerZeroer) -> None:
        scales = zeroer.scales if isinstance(zeroer, _ZeroerA2) else None
        if scales is None:
            self._replace_zeroer(zeroer)
            return
        groups = [[self._layers[name] for name in specs] for specs in self._specs]
        scaled_groups = {i for i, group in enumerate(groups) if any(map(scales.refills, group))}
        self._replace_zeroer(scales.wrap(zeroer, scaled_groups))

    def _stock_zeroer(self) -> Any:
        """Have vllm-ascend build a new one, and leave the runner as it was.

        It has none for most models, and 0.23's own has its tables in memory that sleep discards.
        """
        members, attribute = vars(self._runner), self._zeroer_attribute
        before = {attribute: members[attribute]} if attribute in members else {}
        try:
            self._runner._init_kv_zero_meta()
            return members[attribute]
        except Exception as error:
            # Unequal pages, say. Direct writes serve every layout.
            logger.info("kvscrub: vllm-ascend's zeroer refuses this cache: %r", error)
            return None
        finally:
            members.pop(attribute, None)
            members.update(before)

    def _require_static_data_survives(
        self, groups: list[GroupViews], cleared: Layout, scales: Scales | None
    ) -> None:
        static = {name: self._views_of(name)[1] for group in groups for name in group}
        if not any(static.values()):
            return
        # Proves that static data shares no byte with another id.
        plan_layout({"data": groups, "static": static}, self._num_blocks)
        for name, views in static.items():
            if views and not (scales and scales.refills(self._layers[name])):
                kept = plan_layout(views, self._num_blocks)
                apart = cleared.bytes_per_block + kept.bytes_per_block
                if count_bytes(cleared.ranges, kept.ranges) < apart:
                    raise UnsafeLayoutError(
                        f"{name} keeps static data in bytes that another layer's blocks use, "
                        "and nothing would refill it"
                    )


class _ZeroerA2(RunnerZeroer):
    """vllm-ascend's Triton kernel where it is right, and direct writes for all that it leaves."""

    def __init__(
        self,
        whole: KVBlockZeroer,
        rest: KVBlockZeroer,
        kernels: list[TritonKernel],
        scales: Scales | None,
    ) -> None:
        super().__init__([whole])
        self.scales = scales
        self.needs_groups = scales is not None
        self._rest = rest
        self._kernels = kernels

    @property
    def details(self) -> dict[str, str]:
        return {"attention_write": "triton" if self._kernels else "slices"}

    def _zero(self, block_ids: list[int], count: Cleared) -> None:
        # First, because it checks the ids, and the kernel would write wherever they point.
        self._rest.zero_block_ids(block_ids)
        for kernel in self._kernels:
            kernel.zero_block_ids(block_ids)
        count["blocks"] += len(block_ids)
        count["bytes"] += len(block_ids) * self.bytes_per_block

    def clear_all(self) -> None:
        super().clear_all()
        if self.scales is not None:
            self.scales.refill_all()

    def close(self) -> None:
        super().close()
        self._rest.close()


def _has_triton() -> bool:
    from vllm.triton_utils import HAS_TRITON

    return bool(HAS_TRITON)


def _usable_kernels(stock_zeroer: Any, layout: Layout) -> list[TritonKernel]:
    """A kernel is right only if every byte that it writes for an id is that block's own."""
    kernels = [
        kernel
        for kernel in releases.triton_kernels(stock_zeroer)
        if kernel.can_launch and count_bytes(layout.ranges, kernel.ranges) == layout.bytes_per_block
    ]
    try:
        for kernel in kernels:
            kernel.compile()
    except Exception as error:
        # vllm-ascend may never have launched it for this model, and would have started.
        logger.warning("kvscrub writes slices, since vllm-ascend's kernel fails: %r", error)
        return []
    return kernels


def _left_by(kernels: list[TritonKernel], layout: Layout) -> list[CacheView]:
    """The views that the kernels do not clear in full."""
    written = concatenate([kernel.ranges for kernel in kernels])
    size = count_bytes(written)
    return [
        CacheView(view.tensor, view.block_dim, view.rows_per_block)
        for view in layout.views
        if count_bytes(written, ranges_of(view)) > size
    ]
