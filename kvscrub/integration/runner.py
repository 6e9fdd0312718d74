"""How the plugin finds a model runner's cache, and gives the runner a zeroer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import TypeAlias

import torch

from kvscrub.adapters.views import CacheView
from kvscrub.integration.protocols import KVCacheSpec, ModelRunner
from kvscrub.integration.zeroer import RunnerZeroer

GroupSpecs: TypeAlias = dict[str, KVCacheSpec]
"""The spec of each layer of one cache group. Layers that share another's cache are left out."""
GroupViews: TypeAlias = dict[str, list[CacheView]]
"""The views of each of those layers."""


class RunnerAdapter(ABC):
    """One kind of model runner. Of these methods, only `install` changes the runner."""

    def __init__(
        self, runner: ModelRunner, specs: list[GroupSpecs], rebound_layers: Collection[str]
    ) -> None:
        """The runner's own records do not show the new tensors of `rebound_layers`."""
        self._runner = runner
        self._specs = specs
        self._rebound_layers = rebound_layers

    def limits(self) -> list[str]:
        """Describe each feature of this runner that is in use and makes clearing unsafe."""
        return []

    def reason_logits_cannot_be_checked(self) -> str | None:
        """Return why the rank that answers could miss a NaN in a request's logits, or None."""
        return None

    def reason_nans_never_arise(self) -> str | None:
        """Return why the device's arithmetic gives no NaN and no infinity, or None if it can."""
        return None

    @abstractmethod
    def cache_views(self) -> list[GroupViews]:
        """Return views that cover the bytes of every block, for each cache group in order."""

    def value_views(self) -> list[GroupViews]:
        """Return the cache's views in the dtypes in which the layers read them, for the audit."""
        return self.cache_views()

    def static_views(self) -> list[GroupViews]:
        """Return views of the data that a block has for every request, such as static scales."""
        return [{} for _ in self._specs]

    def readable(self, rows: torch.Tensor) -> torch.Tensor:
        """Return a part of the cache, or a copy of it, that can be viewed as bytes and reduced."""
        return rows

    def write(self, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Copy into a part of the cache. `values` may be on the host, and may need broadcasting."""
        rows.copy_(values)

    @abstractmethod
    def create_zeroer(
        self, num_blocks: int, backend: str, settings: Mapping[str, str]
    ) -> RunnerZeroer:
        """Build a zeroer for the cache. `settings` has each of `Integration.settings`."""

    @abstractmethod
    def install(self, zeroer: RunnerZeroer) -> None:
        """Put a zeroer from `create_zeroer` where the runner looks for its own.

        That keeps vLLM's order within a step: zero, copy blocks, restore state, run the model.
        It is called again, with a new zeroer, after a layer has been bound to new tensors.
        """
