"""Judges the blocks that a KV connector has loaded, when they are first read.

A block that the load has not written is damaged, whatever the connector. So is one that differs
from every copy that this engine has computed, unless another engine may have stored it, with other
rounding. Then it is damaged only if it has the checksum of a block of other tokens.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.plugin.compat.connector_files import OffloadedFiles, claim_folders, folders_of
from kvscrub.plugin.compat.protocols import KVConnector
from kvscrub.plugin.engine.checksums.checks import Check, Content
from kvscrub.plugin.engine.checksums.stored import (
    Digests,
    Keys,
    StoredChecksums,
    digests_of,
    keys_of,
)
from kvscrub.plugin.engine.ledger import Ledger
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
            if folders_of(member):
                how += ", while no other engine shares its folder"
        elif member in plan.with_comparable_loads:
            how = "checked only for unwritten blocks and mix-ups"
        else:
            how = "checked only for unwritten blocks"
        yield f"{type(member).__name__}'s loads are {how}"
    if plan.has_vllms_checksums:
        yield "vLLM checks the loads from a prefill engine, because enable_kv_checksum is set"


class LoadJudge:
    def __init__(self, plan: ConnectorPlan, workers: Sequence[Coverage], ledger: Ledger) -> None:
        self._plan, self._workers, self._ledger = plan, workers, ledger
        self.stored = StoredChecksums(len(workers)) if plan.with_comparable_loads else None
        self._files: dict[KVConnector, OffloadedFiles] = {
            member: files
            for member in plan.like_offloading
            if member in plan.with_exact_loads and (files := OffloadedFiles(member)).hashes_per_file
        }
        self._claims = {member: claim_folders(member) for member in plan.with_exact_loads}
        self._renewed_at = np.zeros(ledger.pool.num_gpu_blocks, np.uint32)
        """The `quarter_turns` of the stored checksums when each block's key was last renewed."""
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
            for group, contents in _contents_in(check, block_ids).items():
                readings = checksums[[rows[i] for i in contents]]
                if self.stored and load.connector in self._plan.with_comparable_loads:
                    equal, damaged = self._compare(self.stored, load, group, contents, readings)
                    matched |= equal
                    wrong |= damaged
                if not load.is_ordered:
                    wrong |= self._unchanged(contents, readings, matched)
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
            for contents in _contents_in(check, set(rows)).values():
                for block_id, (prefix_hash, _) in contents.items():
                    self._last_contents[block_id] = prefix_hash, checksums[rows[block_id]].tolist()
        if not self.stored:
            return
        block_ids = set(rows)
        if self._files and len(self._plan.with_exact_loads) == 1:
            # Such a file is not this engine's, so others may delete it and write it anew.
            block_ids -= {i for i, load in check.loads.items() if load.connector in self._files}
        for group, contents in _contents_in(check, block_ids).items():
            readings = checksums[[rows[i] for i in contents]]
            self.stored.add(_keys(contents, group), readings, _digests(contents))

    def renew(self, check: Check, block_ids: IdArray) -> None:
        """These blocks were read again, so a store may keep them for as long as the pool does."""
        if self.stored and (now := self.stored.quarter_turns):
            due = block_ids[self._renewed_at[block_ids] != now].tolist()
            for group, contents in _contents_in(check, set(due)).items():
                self.stored.renew(_keys(contents, group))
                self._renewed_at[list(contents)] = now

    def forget_stored(self) -> None:
        if self.stored:
            self.stored.clear()

    def note_unverified(self, load: Load) -> None:
        self.num_unverified += not (load.is_unverified or load.is_checked_by_vllm)
        load.is_unverified = True

    def _compare(
        self,
        stored: StoredChecksums,
        load: Load,
        group: int,
        contents: Mapping[int, Content],
        readings: Checksums,
    ) -> tuple[set[int], dict[int, int]]:
        """Return the blocks that equal a copy of this engine's, and the damaged ones' ranks."""
        is_known, ranks = stored.compare(_keys(contents, group), readings)
        matched = set(compress(contents, is_known & (ranks < 0)))
        differing = {i: rank for i, rank in zip(contents, ranks.tolist(), strict=True) if rank >= 0}
        if not differing:
            return matched, {}
        own = self._own_copies(stored, load, group, {i: contents[i].prefix_hash for i in differing})
        if len(own) < len(differing):
            # Under two salts the same tokens have two keys, and a peer's copy can equal either's.
            is_state = contents[min(differing)].tokens_digest is None
            counts_any_copy = is_state and not self._ledger.has_seen_salt
            digests = None if counts_any_copy else _digests(contents)[ranks >= 0]
            if stored.has_any_of(readings[ranks >= 0], digests):
                return matched, differing
        return matched, {block_id: differing[block_id] for block_id in own}

    def _own_copies(
        self, stored: StoredChecksums, load: Load, group: int, hashes: Mapping[int, bytes]
    ) -> list[int]:
        """Leave out the blocks that another engine, or an earlier run, may have stored."""
        claims = self._claims.get(load.connector)
        if claims is None or any(claim.is_shared() for claim in claims):
            return []
        if not (files := self._files.get(load.connector)):
            return list(hashes)
        names = files.last_hashes(hashes.values(), load.block_hashes, group)
        candidates = list(set[bytes]().union(*names))
        ages = files.ages(candidates, group)
        # This engine cannot have written a file before it had computed the file's last block.
        limits = stored.ages(keys_of(candidates, group)) + _SECONDS_OF_DOUBT
        older = set(compress(candidates, ages > limits))
        # Host memory can still have an earlier run's copy from a file that has been deleted.
        present = set(compress(candidates, ages > -np.inf))
        return list(compress(hashes, (its & present and not its & older for its in names)))

    def _unchanged(
        self, contents: Mapping[int, Content], readings: Checksums, matched: set[int]
    ) -> dict[int, int]:
        """Find the blocks that were not cleared, and on some rank still hold another prefix."""
        ranks = {}
        for block_id, sums in zip(contents, readings.tolist(), strict=True):
            prefix_hash = contents[block_id].prefix_hash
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


def _keys(contents: Mapping[int, Content], group: int) -> Keys:
    return keys_of([one.prefix_hash for one in contents.values()], group)


def _digests(contents: Mapping[int, Content]) -> Digests:
    return digests_of([one.tokens_digest for one in contents.values()])


def _contents_in(check: Check, block_ids: set[int]) -> dict[int, dict[int, Content]]:
    """Return the contents of those of the blocks that have a prefix hash, by cache group."""
    by_group: dict[int, dict[int, Content]] = {}
    remaining = block_ids.copy()
    for span in check.spans:
        if span.content_at and remaining and not remaining.isdisjoint(span.block_ids):
            contents = {
                block_id: content
                for index, block_id in enumerate(span.block_ids)
                if block_id in remaining and (content := span.content_at(index))
            }
            if contents:
                remaining.difference_update(contents)
                by_group.setdefault(span.group, {}).update(contents)
    return by_group
