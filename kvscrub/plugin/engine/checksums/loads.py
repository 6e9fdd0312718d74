"""Judges the blocks that a KV connector has loaded, when they are first read.

A block that the load has not written is damaged, whatever the connector. So is one that differs
from every copy that this engine has computed, unless another engine may have stored it, with other
rounding. Then it is damaged only if it has the checksum of a block of another prefix.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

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


def describe_loads(plan: ConnectorPlan) -> Iterator[str]:
    """Yield a clause for status about each connector."""
    for member in plan.without_multi:
        if member in plan.with_exact_loads:
            how = "compared with what this engine stored"
        elif member in plan.with_comparable_loads:
            how = "checked only for unwritten blocks and mix-ups"
        else:
            how = "checked only for unwritten blocks"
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
        self._last_contents: dict[int, tuple[bytes, list[int]]] = {}
        """If loads skip the clear: the prefix hash and checksums that each block last had."""
        self.remembers = bool(self.stored or plan.with_unordered_loads)
        self.num_unverified = 0

    def judge(self, check: Check, rows: Mapping[int, int], checksums: Checksums) -> Verdicts:
        """`rows` says where `checksums` has each block that is read for the first time."""
        by_load: dict[Load, set[int]] = {}
        for block_id, load in check.loads.items():
            # vLLM knows of a load that has failed, and its request starts again.
            if block_id in rows and not load.is_refused:
                by_load.setdefault(load, set()).add(block_id)
        wrong_ranks, num_compared = dict[int, int](), 0
        for load, block_ids in by_load.items():
            matched, wrong = set[int](), dict[int, int]()
            for group, hashes in _hashes_in(check, block_ids).items():
                readings = checksums[[rows[i] for i in hashes]]
                if self.stored and load.connector in self._plan.with_comparable_loads:
                    equal, damaged = self._compare(self.stored, load, group, hashes, readings)
                    matched |= equal
                    wrong |= damaged
                if not load.is_ordered:
                    wrong |= self._unchanged(hashes, readings, matched)
            num_compared += len(matched) + len(wrong)
            for block_id in block_ids - matched:
                group = check.span_of[block_id].group
                if (rank := self._rank_with_zeros(group, checksums[rows[block_id]])) is not None:
                    wrong[block_id] = rank
            if wrong and not load.is_ordered:
                # Its other blocks may hold what an earlier request left, which has no checksum.
                wrong = dict.fromkeys(block_ids - matched, min(wrong.values())) | wrong
            if block_ids.difference(matched, wrong):
                self.note_unverified(load)
            wrong_ranks |= wrong
        return Verdicts(wrong_ranks, num_compared)

    def remember(self, check: Check, rows: Mapping[int, int], checksums: Checksums) -> None:
        """Note the first readings of final blocks. A connector may store a loaded block too."""
        if self._plan.with_unordered_loads:
            for hashes in _hashes_in(check, set(rows)).values():
                for block_id, prefix_hash in hashes.items():
                    self._last_contents[block_id] = prefix_hash, checksums[rows[block_id]].tolist()
        if not self.stored:
            return
        block_ids = set(rows)
        if self._files and len(self._plan.with_exact_loads) == 1:
            # Such a file is not this engine's, so others may delete it and write it anew.
            block_ids -= {i for i, load in check.loads.items() if load.connector in self._files}
        for group, hashes in _hashes_in(check, block_ids).items():
            self.stored.add(keys_of(hashes.values(), group), checksums[[rows[i] for i in hashes]])

    def note_unverified(self, load: Load) -> None:
        self.num_unverified += not (load.is_unverified or load.is_checked_by_vllm)
        load.is_unverified = True

    def _compare(
        self,
        stored: StoredChecksums,
        load: Load,
        group: int,
        hashes: Mapping[int, bytes],
        readings: Checksums,
    ) -> tuple[set[int], dict[int, int]]:
        """Return the blocks that equal a copy of this engine's, and the damaged ones' ranks."""
        is_known, ranks = stored.compare(keys_of(hashes.values(), group), readings)
        matched = set(compress(hashes, is_known & (ranks < 0)))
        differing = {i: rank for i, rank in zip(hashes, ranks.tolist(), strict=True) if rank >= 0}
        if not differing:
            return matched, {}
        own = self._own_copies(stored, load, group, {i: hashes[i] for i in differing})
        if len(own) < len(differing) and stored.has_any_of(readings[ranks >= 0]):
            return matched, differing
        return matched, {block_id: differing[block_id] for block_id in own}

    def _own_copies(
        self, stored: StoredChecksums, load: Load, group: int, hashes: Mapping[int, bytes]
    ) -> list[int]:
        """Leave out the blocks that another engine, or an earlier run, may have stored."""
        if load.connector not in self._plan.with_exact_loads:
            return []
        if not (files := self._files.get(load.connector)):
            return list(hashes)
        names = files.last_hashes(hashes.values(), load.block_hashes, group)
        candidates = list(set[bytes]().union(*names))
        # This engine cannot have written a file before it had computed the file's last block.
        limits = stored.ages(keys_of(candidates, group)) + _SECONDS_OF_DOUBT
        of_others = set(compress(candidates, files.ages(candidates, group) > limits))
        return list(compress(hashes, map(of_others.isdisjoint, names)))

    def _unchanged(
        self, hashes: Mapping[int, bytes], readings: Checksums, matched: set[int]
    ) -> dict[int, int]:
        """Find the blocks that were not cleared, and on some rank still hold another prefix."""
        ranks = {}
        for (block_id, prefix_hash), sums in zip(hashes.items(), readings.tolist(), strict=True):
            last_hash, last_sums = self._last_contents.get(block_id, (prefix_hash, []))
            if last_hash != prefix_hash and block_id not in matched:
                for index, (before, now) in enumerate(zip(last_sums, sums, strict=True)):
                    if now and now == before:
                        ranks[block_id] = index
        return ranks

    def _rank_with_zeros(self, group: int, checksums: Checksums) -> int | None:
        """A cleared block is zero when its load begins, and no model computes nothing but zeros."""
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
