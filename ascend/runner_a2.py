"""vllm-ascend on an A2 or later, where attention and recurrent state overlay each other."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.layout import Layout, plan_layout
from kvscrub.adapters.ranges import count_bytes, ranges_of
from kvscrub.adapters.runner import GroupViews, RunnerZeroer, received_by
from kvscrub.adapters.selection import create_zeroer
from kvscrub.adapters.views import CacheView
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.ascend import releases
from kvscrub.ascend.runner import AscendRunner

logger = logging.getLogger("vllm.kvscrub")


class RunnerA2(AscendRunner):
    def create_zeroer(
        self, num_blocks: int, backend: str, settings: Mapping[str, str]
    ) -> RunnerZeroer:
        views = self.cache_views()
        stock = self._stock_zeroer()
        scales = _Scales(stock) if hasattr(stock, "delegate") else None
        kernel = stock.delegate if scales else stock
        self._require_static_data_survives(views, scales)

        whole = create_zeroer(views, num_blocks, backend)
        use_triton = backend == "ascend" and _has_triton()
        rest = _left_by(kernel, plan_layout(views, num_blocks)) if use_triton else None
        if rest is None:
            return _ZeroerA2(whole, whole, None, scales)
        # Compiles the kernel. Block 0 is vLLM's scratch.
        stock.zero_block_ids([0])
        return _ZeroerA2(whole, create_zeroer(rest, num_blocks, backend), kernel, scales)

    def install(self, zeroer: RunnerZeroer) -> None:
        scales = zeroer.scales if isinstance(zeroer, _ZeroerA2) else None
        if scales is None:
            self._replace_zeroer(zeroer)
            return
        groups = [[self._layers[name] for name in specs] for specs in self._specs]
        scaled_groups = {i for i, group in enumerate(groups) if any(map(scales.refills, group))}
        self._replace_zeroer(scales.wrap(zeroer, scaled_groups))

    def _stock_zeroer(self) -> Any:
        """vllm-ascend builds one for some models only, so have it build one for the others."""
        runner, attribute = self._runner, self._zeroer_attribute
        if (stock := getattr(runner, attribute, None)) is not None:
            return stock
        had_attribute = hasattr(runner, attribute)
        try:
            runner._init_kv_zero_meta()
            return getattr(runner, attribute)
        except Exception as error:
            # Unequal pages, say. Direct writes serve every layout.
            logger.info("kvscrub: vllm-ascend's zeroer refuses this cache: %r", error)
            return None
        finally:
            vars(runner).pop(attribute, None)
            if had_attribute:
                setattr(runner, attribute, None)

    def _require_static_data_survives(
        self, groups: list[GroupViews], scales: "_Scales | None"
    ) -> None:
        static = {name: self._views_of(name)[1] for group in groups for name in group}
        if not any(static.values()):
            return
        # Proves that static data shares no byte with another id.
        plan_layout({"data": groups, "static": static}, self._num_blocks)
        cleared = plan_layout(groups, self._num_blocks)
        for name, views in static.items():
            if views and not (scales and scales.refills(self._layers[name])):
                kept = plan_layout(views, self._num_blocks)
                apart = cleared.bytes_per_block + kept.bytes_per_block
                if count_bytes(cleared.ranges, kept.ranges) < apart:
                    raise UnsafeLayoutError(
                        f"{name} keeps static data in bytes that another layer's blocks use, "
                        "and nothing would refill it"
                    )


class _Scales:
    """0.35's wrapper that rewrites the static MXFP scales in a block after each clear."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._pages = wrapper._scale_pages
        self._states = [state for states in self._pages.layouts.values() for state in states]

    def refills(self, layer: Any) -> bool:
        return getattr(layer, "mxfp_v_scale", None) in self._states

    def refill_all(self) -> None:
        for state in self._states:
            state.restore_cache()

    def wrap(self, zeroer: RunnerZeroer, scaled_groups: set[int]) -> Any:
        """The wrapper itself must stay, since waking from sleep looks for its class."""
        self._wrapper.delegate = zeroer
        self._pages.refill = partial(_refill_where_scaled, self._pages.refill, scaled_groups)
        return self._wrapper


def _refill_where_scaled(
    refill: Callable[[list[int]], None], scaled_groups: set[int], block_ids: list[int]
) -> None:
    """In a block that another group received, the scales' bytes are that group's zeroed state."""
    if scaled := received_by(scaled_groups, block_ids):
        refill(scaled)


class _ZeroerA2(RunnerZeroer):
    """vllm-ascend's Triton kernel where it is right, and direct writes for all that it leaves."""

    def __init__(
        self, whole: KVBlockZeroer, rest: KVBlockZeroer, kernel: Any, scales: _Scales | None
    ) -> None:
        super().__init__([whole])
        self.scales = scales
        self.needs_groups = scales is not None
        self._rest = rest
        self._kernel = kernel

    @property
    def details(self) -> dict[str, str]:
        return {"attention_write": "slices" if self._kernel is None else "triton"}

    def zero_block_ids(self, block_ids: list[int]) -> None:
        # First, because it checks the ids, and the kernel would write wherever they point.
        self._rest.zero_block_ids(block_ids)
        if self._kernel is not None:
            releases.launch_triton_kernel(self._kernel, block_ids)
        self.blocks_cleared += len(block_ids)
        self.bytes_cleared += len(block_ids) * self.bytes_per_block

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


def _left_by(kernel: Any, layout: Layout) -> list[CacheView] | None:
    """The views that the kernel does not clear in full, or None if it must not be used.

    It is right only if every byte that it writes for an id is one of that block's own.
    """
    written = releases.triton_kernel_ranges(kernel)
    if written is None or count_bytes(layout.ranges, written) > layout.bytes_per_block:
        return None
    size = count_bytes(written)
    return [
        CacheView(view.tensor, view.block_dim, view.rows_per_block)
        for view in layout.views
        if count_bytes(written, ranges_of(view)) > size
    ]
