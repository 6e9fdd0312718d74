"""The static MXFP scales that vllm-ascend 0.35 keeps in bytes that recurrent state overlays."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvscrub.adapters.runner import RunnerZeroer, received_by


class Scales:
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
