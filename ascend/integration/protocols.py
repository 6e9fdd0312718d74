"""The parts of vllm-ascend's own classes that kvscrub uses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

import torch

LayerCache: TypeAlias = torch.Tensor | Sequence["LayerCache"] | None
"""What vllm-ascend binds to a layer. The members of the outer sequence are its components."""


class KVPPRuntime(Protocol):
    scheduler: object | None


class MXFPVScale(Protocol):
    def restore_cache(self) -> None: ...


class MXFPScalePages(Protocol):
    layouts: Mapping[object, Sequence[MXFPVScale]]
    refill: Callable[[list[int]], None]


class BlockZeroer(Protocol):
    """What a runner calls: one of vllm-ascend's zeroers, or a `RunnerZeroer`."""

    def zero_block_ids(self, block_ids: list[int]) -> None: ...


class MXFPVScaleBlockZeroer(BlockZeroer, Protocol):
    delegate: BlockZeroer
    _scale_pages: MXFPScalePages
