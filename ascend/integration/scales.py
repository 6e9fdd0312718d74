"""The static MXFP scales that vllm-ascend 0.35 keeps in bytes that recurrent state overlays."""

from collections.abc import Callable
from functools import partial

from kvscrub.ascend.integration import probes
from kvscrub.ascend.integration.protocols import BlockZeroer, MXFPVScaleBlockZeroer
from kvscrub.integration.protocols import AttentionLayerBase
from kvscrub.integration.step_ids import received_by
from kvscrub.integration.zeroer import RunnerZeroer


class ScaleRefiller:
    """Drives 0.35's wrapper zeroer, which writes a block's scales again after each clear."""

    def __init__(self, wrapper: MXFPVScaleBlockZeroer) -> None:
        self._wrapper = wrapper
        self._pages = wrapper._scale_pages
        self._scales = [scale for scales in self._pages.layouts.values() for scale in scales]
        self.stock_zeroer = wrapper.delegate

    def refills(self, layer: AttentionLayerBase) -> bool:
        return probes.LAYER_SCALE.read(layer) in self._scales

    def refill_all(self) -> None:
        for scale in self._scales:
            scale.restore_cache()

    def wrap(self, zeroer: RunnerZeroer, scaled_groups: set[int]) -> BlockZeroer:
        """Put `zeroer` inside the wrapper, and return the wrapper for the runner to call.

        The wrapper must stay, because vllm-ascend looks for its class on waking from sleep.
        """
        self._wrapper.delegate = zeroer
        self._pages.refill = partial(_refill_scaled_groups, self._pages.refill, scaled_groups)
        return self._wrapper


def _refill_scaled_groups(
    refill: Callable[[list[int]], None], scaled_groups: set[int], block_ids: list[int]
) -> None:
    """Skip other groups' blocks, where the same bytes hold recurrent state that must stay zero."""
    if scaled := received_by(scaled_groups, block_ids):
        refill(scaled)
