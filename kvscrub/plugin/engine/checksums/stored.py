"""Remembers the checksums of computed blocks, to compare with what a KV connector loads."""

from collections.abc import Iterable
from time import monotonic
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from kvscrub.plugin.messages.checksums import Checksums

Keys: TypeAlias = npt.NDArray[np.uint64]
Digests: TypeAlias = npt.NDArray[np.uint16]
_Integers: TypeAlias = npt.NDArray[np.int64]
_Mask: TypeAlias = npt.NDArray[np.bool_]

CAPACITY = 10_000_000
MOST_COPIES = 8
"""A key with this many different copies gets no more, so that no search becomes long."""

_GROUP_STRIDE = 0x9E3779B97F4A7C15
_MOVED = 0
"""The key of a row whose copy has moved. The row still links its bucket's chain."""


def keys_of(block_hashes: Iterable[bytes], group: int) -> Keys:
    """Return the keys of the blocks that have these hashes in one cache group."""
    starts = np.frombuffer(b"".join([one[:8] for one in block_hashes]), np.uint64)
    return starts ^ np.uint64(group * _GROUP_STRIDE % 2**64)


def digests_of(tokens_digests: Iterable[int | None]) -> Digests:
    return np.array([one or 0 for one in tokens_digests], np.int64).astype(np.uint16)


class _Copies(NamedTuple):
    """The remembered copies of some keys."""

    indices: _Integers
    """Which of the keys each one belongs to."""
    rows: _Integers


class StoredChecksums:
    """The checksums of the last `capacity` different copies of blocks that the engine computed.

    A hash that is computed twice can have two sets of bytes, by rounding, and a connector may keep
    either. So a load is sound if it equals any copy, and it is unknown if a copy is missing.

    The copies are numbered, and lie in a ring. Each links to the previous one in its hash bucket,
    so the oldest end of a chain lapses as the ring turns, and nothing is ever rehashed. The system
    supplies the ring's pages as they are first written. A full one takes 23 bytes for each copy,
    8 more for each rank, and 34 MB for the buckets.

    A store keeps a popular block for ever, so a key that is in use has its copies moved to the
    ring's front. Otherwise the engine would know only the copy that it computes next.
    """

    def __init__(self, num_ranks: int, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._keys = np.zeros(capacity, np.uint64)
        self._checksums = np.zeros((num_ranks, capacity), np.int64).T
        """One rank's sums lie together, so that `has_any_of` reads only those."""
        self._digests = np.zeros(capacity, np.uint16)
        """16 bits of each copy's `tokens_digest`."""
        self._start = monotonic()
        self._seconds = np.zeros(capacity, np.float32)
        """When each copy was added, counted from `_start`."""
        self._ordinals = np.zeros(capacity, np.uint8)
        """1 for a key's first copy, 2 for its second, and so on."""
        self._columns: list[npt.NDArray[np.generic]]
        self._columns = [self._checksums, self._digests, self._ordinals, self._seconds]
        self._previous = np.zeros(capacity, np.int64)
        self._newest_in_bucket = np.full(1 << (capacity // 4).bit_length(), -1)
        """It is written now, or the first steps would wait for all its pages."""
        self._oldest = self._next = 1

    @property
    def quarter_turns(self) -> int:
        """It is enough to renew a key once for each value of this."""
        return self._next * 4 // self._capacity

    def add(self, keys: Keys, checksums: Checksums, digests: Digests) -> None:
        """Remember a copy of each key. `checksums` has a row for each, with a sum for each rank."""
        self.renew(keys)
        while len(keys):
            copies = self._copies_of(keys)
            ordinals = self._num_taken(copies, len(keys)) + 1
            is_new = ordinals <= MOST_COPIES
            is_new[copies.indices[~self._differences(copies, checksums).any(axis=1)]] = False
            new = is_new.nonzero()[0]
            # Two copies of a key in one call must see each other, so the second waits for a round.
            now = new[np.unique(keys[new], return_index=True)[1]]
            seconds = np.full(len(now), monotonic() - self._start, np.float32)
            self._append(keys[now], checksums[now], digests[now], ordinals[now], seconds)
            is_new[now] = False
            keys, checksums, digests = keys[is_new], checksums[is_new], digests[is_new]

    def renew(self, keys: Keys) -> None:
        """Move the keys' copies to the front, unless they are in the ring's newest quarter."""
        if not self.quarter_turns:
            return
        rows = self._copies_of(keys).rows
        rows = np.unique(rows[(self._next - 1 - rows) % self._capacity >= self._capacity // 4])
        old_keys, self._keys[rows] = self._keys[rows], _MOVED
        self._append(old_keys, *(column[rows] for column in self._columns))

    def compare(self, keys: Keys, checksums: Checksums) -> tuple[_Mask, _Integers]:
        """Return whether each block can be judged, and a rank in which it differs, or else -1."""
        copies = self._copies_of(keys)
        num_taken = self._num_taken(copies, len(keys))
        num_kept = np.bincount(copies.indices, minlength=len(keys))
        is_known = (num_kept > 0) & (num_kept == num_taken) & (num_taken < MOST_COPIES)
        differences = self._differences(copies, checksums)
        # The copy that differs in the fewest ranks is the one that the connector kept.
        by_distance = np.argsort(differences.sum(axis=1), kind="stable")
        indices, firsts = np.unique(copies.indices[by_distance], return_index=True)
        nearest = differences[by_distance[firsts]]
        differing_rank = np.full(len(keys), -1)
        differing_rank[indices] = np.where(nearest.any(axis=1), nearest.argmax(axis=1), -1)
        is_known[indices] |= differing_rank[indices] < 0
        differing_rank[~is_known] = -1
        return is_known, differing_rank

    def has_any_of(self, checksums: Checksums, digests: Digests | None = None) -> bool:
        """Whether any copy has exactly the sums of one of these rows. It reads the whole table.

        With the rows' `digests`, a copy of the same tokens does not count.
        """
        # Sixteen bits of the first rank's sum rule out nearly every copy, in one pass.
        may_match = np.zeros(1 << 16, np.bool_)
        may_match[checksums[:, 0].astype(np.uint16)] = True
        rows = may_match[self._checksums[: self._next, 0].astype(np.uint16)].nonzero()[0]
        rows = rows[(rows - self._oldest) % self._capacity < self._next - self._oldest]
        rows = rows[np.isin(self._checksums[rows, 0], checksums[:, 0])]
        is_equal = (self._checksums[rows, None] == checksums).all(axis=2)
        if digests is not None:
            is_equal &= self._digests[rows, None] != digests
        return bool(is_equal.any())

    def ages(self, keys: Keys) -> npt.NDArray[np.float64]:
        """Return the seconds since each key's oldest copy was added, or -inf if it has none."""
        copies, firsts = self._copies_of(keys), np.full(len(keys), np.inf)
        np.minimum.at(firsts, copies.indices, self._seconds[copies.rows])
        return np.asarray(monotonic() - self._start - firsts)

    def clear(self) -> None:
        self._oldest = self._next

    def _buckets(self, keys: Keys) -> _Integers:
        return keys.view(np.int64) & (len(self._newest_in_bucket) - 1)

    def _copies_of(self, keys: Keys) -> _Copies:
        """Walk the chains of all the keys' buckets together."""
        numbers = self._newest_in_bucket[self._buckets(keys)]
        indices = np.arange(len(keys))
        all_indices, all_rows = [indices[:0]], [indices[:0]]
        while len(alive := (numbers >= self._oldest).nonzero()[0]):
            indices, rows = indices[alive], numbers[alive] % self._capacity
            all_indices.append(indices)
            all_rows.append(rows)
            numbers = self._previous[rows]
        indices, rows = np.concatenate(all_indices), np.concatenate(all_rows)
        is_copy = self._keys[rows] == keys[indices]
        return _Copies(indices[is_copy], rows[is_copy])

    def _num_taken(self, copies: _Copies, num_keys: int) -> npt.NDArray[np.uint8]:
        """Count each key's copies, including those that the ring has since dropped."""
        counts = np.zeros(num_keys, np.uint8)
        np.maximum.at(counts, copies.indices, self._ordinals[copies.rows])
        return counts

    def _differences(self, copies: _Copies, checksums: Checksums) -> _Mask:
        return np.not_equal(self._checksums[copies.rows], checksums[copies.indices])

    def _append(self, keys: Keys, *values: npt.NDArray[np.generic]) -> None:
        """`values` has an array for each of `_columns`."""
        waiting, buckets = np.arange(len(keys)), self._buckets(keys)
        while len(waiting):
            # A bucket takes one copy at a time, so the others wait for the next round.
            firsts = np.unique(buckets[waiting], return_index=True)[1][: self._capacity]
            now, waiting = waiting[firsts], np.delete(waiting, firsts)
            numbers = np.arange(self._next, self._next + len(now))
            rows = numbers % self._capacity
            for column, its_values in zip(
                (self._keys, *self._columns), (keys, *values), strict=True
            ):
                column[rows] = its_values[now]
            self._previous[rows] = self._newest_in_bucket[buckets[now]]
            self._newest_in_bucket[buckets[now]] = numbers
            self._next += len(now)
        self._oldest = max(self._oldest, self._next - self._capacity)
