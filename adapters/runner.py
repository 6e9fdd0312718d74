"""A model runner as the plugin sees it, so that a vendor's folder can describe its own."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias, TypedDict

from kvscrub.adapters.views import CacheView
from kvscrub.adapters.zeroer import KVBlockZeroer

GroupSpecs: TypeAlias = dict[str, Any]
"""vLLM's spec for each layer of one cache group that has memory of its own."""
GroupViews: TypeAlias = dict[str, list[CacheView]]
"""The views of each layer of one cache group."""


class StepIds(list[int]):
    """The block ids that a step clears, with what else the scheduler knows of them.

    A runner hands the scheduler's list to its zeroer as it is, so these need no hook.
    """

    groups: Mapping[int, int] = MappingProxyType({})
    """For new blocks, the index of the cache group that received each."""
    num_freed = 0
    """How many ids, at the end of the list, are of freed blocks and not of new ones."""


class Cleared(TypedDict):
    blocks: int
    bytes: int


def received_by(groups: Collection[int], block_ids: list[int]) -> list[int]:
    """The ids that went to these cache groups. One whose group is not known may be any group's."""
    group_of = block_ids.groups if isinstance(block_ids, StepIds) else {}
    return [i for i in block_ids if i not in group_of or group_of[i] in groups]


class RunnerZeroer:
    """What stands in for a runner's own zeroer. `parts` share no byte and cover the cache."""

    # 0.26's warm-up compiles vLLM's own kernel from this, unless it is None.
    _meta = None

    needs_groups = False
    """Whether the scheduler should name the group that received each block."""

    def __init__(self, parts: Sequence[KVBlockZeroer]) -> None:
        self._parts = parts
        self.backend = parts[0].backend
        self.num_blocks = parts[0].num_blocks
        self.bytes_per_block = sum(part.bytes_per_block for part in parts)
        self.cleared_as_new = Cleared(blocks=0, bytes=0)
        self.cleared_as_freed = Cleared(blocks=0, bytes=0)

    @property
    def limits(self) -> list[str]:
        """What it leaves uncleared at present, and why."""
        return []

    @property
    def details(self) -> dict[str, str]:
        """The vendor's choices that are in force."""
        return {}

    def zero_block_ids(self, block_ids: list[int]) -> None:
        if isinstance(block_ids, StepIds) and (num_freed := block_ids.num_freed):
            self.zero_freed_ids(block_ids[-num_freed:])
            new_ids = StepIds(block_ids[:-num_freed])
            new_ids.groups = block_ids.groups
            block_ids = new_ids
        if block_ids:
            self._zero(block_ids, self.cleared_as_new)

    def zero_freed_ids(self, block_ids: list[int]) -> None:
        self._zero(block_ids, self.cleared_as_freed)

    def clear_all(self) -> None:
        for part in self._parts:
            part.clear_all()

    def warmup(self, num_blocks: int) -> None:
        for part in self._parts:
            part.warmup()

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _zero(self, block_ids: list[int], count: Cleared) -> None:
        """Clear the blocks, and add what was cleared to `count`."""
        for part in self._parts:
            part.zero_block_ids(block_ids)
        count["blocks"] += len(block_ids)
        count["bytes"] += len(block_ids) * self.bytes_per_block


class Runner(ABC):
    """Only `install` changes what the runner does."""

    def __init__(self, runner: Any, specs: list[GroupSpecs]) -> None:
        self._runner = runner
        self._specs = specs

    def limits(self) -> list[str]:
        """Features of this kind of runner that make kvscrub hold back."""
        return []

    @abstractmethod
    def cache_views(self) -> list[GroupViews]:
        """The cache, group by group. Layers that borrow another's cache are left out."""

    def value_views(self) -> list[GroupViews]:
        """The same, in the dtypes in which the layers read it."""
        return self.cache_views()

    @abstractmethod
    def create_zeroer(
        self, num_blocks: int, backend: str, settings: Mapping[str, str]
    ) -> RunnerZeroer:
        """`settings` has a value for each of the vendor's variables."""

    @abstractmethod
    def install(self, zeroer: RunnerZeroer) -> None:
        """Put a zeroer from `create_zeroer` where the runner looks for its own.

        That keeps vLLM's order within a step: zero, copy blocks, restore state, run the model.
        """
