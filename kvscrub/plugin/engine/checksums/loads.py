"""Judges the blocks that a KV connector has loaded, when they are first read.

A block of zeros is a failed load from any connector. A block that differs from every copy that this
engine has computed is damaged, unless another engine may have stored it, with other rounding. Then
it is damaged only if it has the checksum of a block of another prefix.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvscrub.plugin.compat.connector_files import OffloadedFiles
from kvscrub.plugin.compat.protocols import KVConnector
from kvscrub.plugin.engine.checksums.checks import Check
from kvscrub.plugin.engine.checksums.stored import StoredChecksums, keys_of
from kvscrub.plugin.engine.transfers.loads import Load
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.messages.checksums import Checksums, Coverage

_SECONDS_OF_DOUBT = 1
"""A file system can round its times, and a file can be written just before its checksum arrives."""


class Verdicts(NamedTuple):
    wrong_ranks: dict[int, int]
    """For each block that has the wrong bytes, the index of a worker on which it has."""
    num_compared: int


class _Difference(NamedTuple):
    """A loaded block that equals none of this engine's copies."""

    block_id: int
    prefix_hash: bytes
    rank_index: int


def describe_loads(plan: ConnectorPlan) -> Iterator[str]:
    """Yield a clause for status about each connector."""
    for member in plan.without_multi:
        if member in plan.with_exact_loads:
            how = "compared with what this engine stored"
        elif member in plan.with_comparable_loads:
            how = "checked only for zeros and mix-ups"
        else:
            how = "checked only for zeros"
        yield f"{type(member).__name__}'s loads are {how}"
    if plan.has_vllms_checksums:
        yield "vLLM checks the loads from a prefill engine, because enable_kv_checksum is set"


class LoadJudge:
    def __init__(self, plan: ConnectorPlan, workers: Sequence[Coverage]) -> None:
        self._plan, self._workers = plan, workers
        self.stored = StoredChecksums(len(workers)) if plan.with_comparable_loads else None
        self._files: dict[KVConnector, OffloadedFiles] = {
            member: files
            for member in plan.like_offloading
            if member in plan.with_exact_loads and (files := OffloadedFiles(member)).hashes_per_file
        }
        self.num_unverified = 0

    def judge(self, check: Check, rows: Mapping[int, int], checksums: Checksums) -> Verdicts:
        """`rows` says where `checksums` has each block that is read for the first time."""
        # vLLM knows of a load that has failed, and its request starts again.
        loads = {i: load for i, load in check.loads.items() if i in rows and not load.is_refused}
        wrong_ranks, compared = dict[int, int](), set[int]()
        if stored := self.stored:
            comparable = self._plan.with_comparable_loads
            block_ids = {i for i, load in loads.items() if load.connector in comparable}
            differences: dict[tuple[Load, int], list[_Difference]] = {}
            for group, hashes in _hashes_in(check, block_ids).items():
                keys = keys_of(hashes.values(), group)
                is_known, ranks = stored.compare(keys, checksums[[rows[i] for i in hashes]])
                compared.update(np.compress(is_known & (ranks < 0), list(hashes)).tolist())
                for (i, prefix_hash), rank in zip(hashes.items(), ranks.tolist(), strict=True):
                    if rank >= 0:
                        difference = _Difference(i, prefix_hash, rank)
                        differences.setdefault((loads[i], group), []).append(difference)
            for (load, group), found in differences.items():
                damaged = self._own_copies(stored, load, group, found)
                # This search reads the whole table, so one block stands for the load.
                if not damaged and stored.has_checksum(checksums[rows[found[0].block_id]]):
                    damaged = found
                wrong_ranks |= {one.block_id: one.rank_index for one in damaged}
            compared.update(wrong_ranks)
        for block_id in loads.keys() - compared:
            group = check.span_of[block_id].group
            if (rank := self._rank_with_zeros(group, checksums[rows[block_id]])) is not None:
                wrong_ranks[block_id] = rank
            else:
                self.note_unverified(loads[block_id])
        return Verdicts(wrong_ranks, len(compared))

    def remember(self, check: Check, rows: Mapping[int, int], checksums: Checksums) -> None:
        """A connector may store any of the blocks in `rows`, also one that was loaded."""
        if not self.stored:
            return
        block_ids = set(rows)
        if self._files and len(self._plan.with_exact_loads) == 1:
            # Such a file is not this engine's, so others may delete it and write it anew.
            block_ids -= {i for i, load in check.loads.items() if load.connector in self._files}
        for group, hashes in _hashes_in(check, block_ids).items():
            self.stored.add(keys_of(hashes.values(), group), checksums[[rows[i] for i in hashes]])

    def note_unverified(self, load: Load) -> None:
        self.num_unverified += not load.is_unverified
        load.is_unverified = True

    def _own_copies(
        self, stored: StoredChecksums, load: Load, group: int, found: list[_Difference]
    ) -> list[_Difference]:
        """Leave out the blocks that another engine, or an earlier run, may have stored."""
        if load.connector not in self._plan.with_exact_loads:
            return []
        if not (files := self._files.get(load.connector)):
            return found
        names = files.last_hashes([one.prefix_hash for one in found], load.block_hashes, group)
        candidates = list(set[bytes]().union(*names))
        # This engine cannot have written a file before it had computed the file's last block.
        earliest = stored.ages(keys_of(candidates, group)) + _SECONDS_OF_DOUBT
        is_older = np.greater(files.ages(candidates, group), earliest)
        of_others = {name for name, its in zip(candidates, is_older, strict=True) if its}
        return [one for one, its in zip(found, names, strict=True) if of_others.isdisjoint(its)]

    def _rank_with_zeros(self, group: int, checksums: Checksums) -> int | None:
        """A block is zero when its load begins, and no model computes nothing but zeros."""
        for index, worker in enumerate(self._workers):
            covered = worker.groups.get(group)
            if covered and covered.has_checksums and not checksums[index]:
                return index
        return None


def _hashes_in(check: Check, block_ids: set[int]) -> dict[int, dict[int, bytes]]:
    """Return the prefix hashes of those of the blocks that have one, by cache group."""
    by_group: dict[int, dict[int, bytes]] = {}
    remaining = block_ids.copy()
    for span in check.spans:
        if span.hash_at and remaining and not remaining.isdisjoint(span.block_ids):
            hashes = {
                block_id: prefix_hash
                for index, block_id in enumerate(span.block_ids)
                if block_id in remaining and (prefix_hash := span.hash_at(index))
            }
            if hashes:
                remaining.difference_update(hashes)
                by_group.setdefault(span.group, {}).update(hashes)
    return by_group
