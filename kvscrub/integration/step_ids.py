"""The list of block ids that the scheduler sends to a runner's zeroer with each step."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Literal, TypeAlias

Cause: TypeAlias = Literal["allocate", "free", "reset", "nan", "corrupt", "forget", "retention"]
"""Why a block is cleared."""


class StepIds(list[int]):
    """A step's `new_block_ids_to_zero`, with what else the scheduler knows about those blocks.

    A runner passes that list to its zeroer unchanged, so the attributes arrive with no extra hook.
    """

    groups: Mapping[int, int] = MappingProxyType({})
    """For new blocks, the index of the cache group that received each."""
    in_every_group = False
    """Whether to clear the new blocks in the other groups' memory too, where that is separate."""
    freed: Mapping[Cause, list[int]] = MappingProxyType({})
    """The ids at the end of the list, which are freed blocks and not new ones, by cause."""
    admits_load = False
    """Whether a KV connector is going to load into some of these blocks."""

    @classmethod
    def of(cls, block_ids: Iterable[int] | None) -> "StepIds":
        """Return `block_ids` itself if it is a `StepIds`, so that its attributes are kept."""
        return block_ids if isinstance(block_ids, StepIds) else cls(block_ids or ())

    def without_freed(self) -> "StepIds":
        new_ids = StepIds(self[: len(self) - sum(map(len, self.freed.values()))])
        vars(new_ids).update(vars(self), freed={})
        return new_ids


def received_by(groups: Collection[int], block_ids: list[int]) -> list[int]:
    """Return the ids that these cache groups received, and those whose group is not known."""
    group_of = block_ids.groups if isinstance(block_ids, StepIds) else {}
    return [i for i in block_ids if i not in group_of or group_of[i] in groups]
