"""Judges the blocks that a KV connector has loaded, when they are first read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvscrub.plugin.engine.checksums.checks import Check
from kvscrub.plugin.engine.checksums.stored import Keys, StoredChecksums, keys_of
from kvscrub.plugin.engine.transfers.loads import Load
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.messages.checksums import Checksums, Coverage


class Verdicts(NamedTuple):
    wrong_ranks: dict[int, int]
    """For each block that has the wrong bytes, the index of a worker on which it has."""
    num_compared: int


class LoadJudge:
    def __init__(self, plan: ConnectorPlan, workers: Sequence[Coverage]) -> None:
        self._exact = plan.with_exact_loads
        self.stored = StoredChecksums(len(workers)) if self._exact else None
        self._workers = workers
        self.num_unverified = 0

    def judge(self, check: Check, rows: Mapping[int, int], checksums: Checksums) -> Verdicts:
        """`rows` says where `checksums` has each block that is read for the first time."""
        wrong_ranks, compared = dict[int, int](), set[int]()
        # vLLM knows of a load that has failed, and its request starts again.
        loads = {i: load for i, load in check.loads.items() if i in rows and not load.is_refused}
        if self.stored:
            exact = {i for i, load in loads.items() if load.connector in self._exact}
            for block_ids, keys in _keys_in(check, exact):
                is_known, ranks = self.stored.compare(keys, checksums[[rows[i] for i in block_ids]])
                compared.update(np.compress(is_known, block_ids).tolist())
                wrong_ranks |= {
                    i: r for i, r in zip(block_ids, ranks.tolist(), strict=True) if r >= 0
                }
        for block_id in loads.keys() - compared:
            group = check.span_of[block_id].group
            if (rank := self._rank_with_zeros(group, checksums[rows[block_id]])) is not None:
                wrong_ranks[block_id] = rank
            else:
                self.note_unverified(loads[block_id])
        return Verdicts(wrong_ranks, len(compared))

    def remember(self, check: Check, rows: Mapping[int, int], checksums: Checksums) -> None:
        """A connector may store any of the blocks in `rows`."""
        if self.stored:
            for block_ids, keys in _keys_in(check, set(rows)):
                self.stored.add(keys, checksums[[rows[i] for i in block_ids]])

    def note_unverified(self, load: Load) -> None:
        self.num_unverified += not load.is_unverified
        load.is_unverified = True

    def _rank_with_zeros(self, group: int, checksums: Checksums) -> int | None:
        """A block is zero when its load begins, and no model computes nothing but zeros."""
        for index, worker in enumerate(self._workers):
            covered = worker.groups.get(group)
            if covered and covered.has_checksums and not checksums[index]:
                return index
        return None


def _keys_in(check: Check, block_ids: set[int]) -> Iterator[tuple[list[int], Keys]]:
    """Yield those of the blocks that have a prefix hash, and their keys, one span at a time."""
    remaining = block_ids.copy()
    for span in check.spans if remaining else ():
        if span.hash_at and not remaining.isdisjoint(span.block_ids):
            hashes = {
                block_id: prefix_hash
                for index, block_id in enumerate(span.block_ids)
                if block_id in remaining and (prefix_hash := span.hash_at(index))
            }
            remaining.difference_update(hashes)
            if hashes:
                yield list(hashes), keys_of(hashes.values(), span.group)
