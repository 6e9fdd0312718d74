"""vllm-ascend on an A2 or later, where attention and recurrent state overlay each other."""

import logging
from collections.abc import Mapping
from typing import cast

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.layout import Layout, plan_layout
from kvscrub.adapters.ranges import concatenate, count_bytes, ranges_of
from kvscrub.adapters.selection import create_zeroer
from kvscrub.adapters.views import CacheView
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.ascend.integration import probes
from kvscrub.ascend.integration.protocols import BlockZeroer, MXFPVScaleBlockZeroer
from kvscrub.ascend.integration.runner import AscendRunnerAdapter
from kvscrub.ascend.integration.scales import ScaleRefiller
from kvscrub.ascend.integration.triton_kernel import TritonKernel, kernels_of
from kvscrub.integration.runner import GroupViews
from kvscrub.integration.zeroer import Cleared, RunnerZeroer

logger = logging.getLogger("vllm.kvscrub")


class RunnerAdapterA2(AscendRunnerAdapter):
    def create_zeroer(
        self, num_blocks: int, backend: str, settings: Mapping[str, str]
    ) -> RunnerZeroer:
        views = self.cache_views()
        stock = self._build_stock_zeroer()
        scales = None
        if probes.WRAPPED_ZEROER.exists_on(stock):
            scales = ScaleRefiller(cast(MXFPVScaleBlockZeroer, stock))
            stock = scales.stock_zeroer
        layout = plan_layout(views, num_blocks)
        self._require_static_data_survives(views, layout, scales)

        whole = create_zeroer(views, num_blocks, backend)
        use_triton = backend == "ascend" and _has_triton()
        kernels = _usable_kernels(stock, layout) if stock and use_triton else []
        rest = whole
        if kernels:
            rest = create_zeroer(_views_not_covered(kernels, layout), num_blocks, backend)
        return _ZeroerA2(whole, rest, kernels, scales)

    def install(self, zeroer: RunnerZeroer) -> None:
        scales = zeroer.scales if isinstance(zeroer, _ZeroerA2) else None
        if scales is None:
            self._replace_zeroer(zeroer)
            return
        groups = [[self._layers[name] for name in specs] for specs in self._specs]
        scaled_groups = {i for i, group in enumerate(groups) if any(map(scales.refills, group))}
        self._replace_zeroer(scales.wrap(zeroer, scaled_groups))

    def _build_stock_zeroer(self) -> BlockZeroer | None:
        """Have vllm-ascend build its own zeroer, and leave the runner as it was.

        The runner's existing one will not do. Most models have none, and 0.23 keeps its tables in
        the memory pool that sleep mode frees.
        """
        members, attribute = vars(self._runner), self._zeroer_attribute
        before = {attribute: members[attribute]} if attribute in members else {}
        try:
            self._init_stock_zeroer()
            stock: BlockZeroer = members[attribute]
            return stock
        except Exception as error:
            # It refuses unequal page sizes, for example. Slice writes serve every layout.
            logger.info("kvscrub: vllm-ascend's zeroer refuses this cache: %r", error)
            return None
        finally:
            members.pop(attribute, None)
            members.update(before)

    def _require_static_data_survives(
        self, groups: list[GroupViews], cleared: Layout, scales: ScaleRefiller | None
    ) -> None:
        """Refuse a cache in which a clear would erase static data that nothing writes again."""
        static = {name: views for group in self.static_views() for name, views in group.items()}
        if not any(static.values()):
            return
        # Raises if static data shares a byte with another block id.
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
    """Clears with vllm-ascend's Triton kernels, and with `rest` where they do not reach."""

    # Triton compiles one variant for a single id, and another for more.
    long_list_length = 2

    def __init__(
        self,
        whole: KVBlockZeroer,
        rest: KVBlockZeroer,
        kernels: list[TritonKernel],
        scales: ScaleRefiller | None,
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
        # This goes first because it checks the ids, which the kernels do not.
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


def _usable_kernels(stock_zeroer: BlockZeroer, layout: Layout) -> list[TritonKernel]:
    """Return the zeroer's kernels that compile, and write only inside the blocks asked for."""
    kernels = [
        kernel
        for kernel in kernels_of(stock_zeroer)
        if kernel.can_launch and count_bytes(layout.ranges, kernel.ranges) == layout.bytes_per_block
    ]
    try:
        for kernel in kernels:
            kernel.compile()
    except Exception as error:
        # Stock vllm-ascend may never launch it for this model, so do not stop start-up.
        logger.warning("kvscrub writes slices, since vllm-ascend's kernel fails: %r", error)
        return []
    return kernels


def _views_not_covered(kernels: list[TritonKernel], layout: Layout) -> list[CacheView]:
    """Return the views that the kernels do not clear in full."""
    written = concatenate([kernel.ranges for kernel in kernels])
    size = count_bytes(written)
    return [
        CacheView(view.tensor, view.block_dim, view.rows_per_block)
        for view in layout.views
        if count_bytes(written, ranges_of(view)) > size
    ]
