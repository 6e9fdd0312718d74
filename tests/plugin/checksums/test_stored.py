"""The table of stored checksums, against a dictionary that forgets nothing."""

import random
from collections import defaultdict

import numpy as np
import pytest

from kvscrub.plugin.engine.checksums import stored
from kvscrub.plugin.engine.checksums.stored import MOST_COPIES, StoredChecksums, digests_of, keys_of


def add(table, *copies):
    keys, rows = zip(*copies, strict=True)
    table.add(np.array(keys, np.uint64), np.array(rows), digests_of(key % 1000 for key in keys))


def verdict(table, key, row):
    (is_known,), (rank,) = table.compare(np.array([key], np.uint64), np.array([row]))
    return int(rank) if is_known else None


def test_a_load_may_equal_any_copy_and_the_nearest_one_names_the_rank():
    table = StoredChecksums(3, capacity=64)
    add(table, (7, [1, 2, 3]), (7, [4, 5, 6]))
    rows = [1, 2, 3], [4, 5, 6], [1, 2, 9], [4, 9, 6], [9, 9, 9]
    assert [verdict(table, 7, row) for row in rows] == [-1, -1, 2, 1, 0]
    assert verdict(table, 8, [1, 2, 3]) is None


def test_a_key_with_too_many_copies_is_unknown_unless_it_matches():
    table = StoredChecksums(1, capacity=64)
    add(table, *[(7, [1])] * 100)
    assert verdict(table, 7, [2]) == 0
    add(table, *((7, [copy]) for copy in range(2, MOST_COPIES + 2)))
    assert [verdict(table, 7, [copy]) for copy in (1, MOST_COPIES + 1)] == [-1, None]


def test_a_key_is_unknown_once_the_ring_has_dropped_one_of_its_copies():
    table = StoredChecksums(1, capacity=4)
    add(table, (7, [1]))
    add(table, (7, [2]))
    add(table, *((key, [key]) for key in (10, 11, 12)))
    assert [verdict(table, 7, [copy]) for copy in (1, 2)] == [None, -1]
    assert [table.has_any_of(np.array([[copy]])) for copy in (1, 2, 12)] == [False, True, True]


@pytest.mark.parametrize("use", ["is_renewed", "is_computed_again"])
def test_a_key_that_is_in_use_keeps_its_copies_while_the_ring_turns(use):
    table = StoredChecksums(1, capacity=16)
    add(table, (7, [1]), (7, [2]), (8, [3]))
    for key in range(100, 200):
        add(table, (key, [key]))
        if key % 5 == 0 and use == "is_renewed":
            table.renew(np.array([7, 7], np.uint64))
        elif key % 5 == 0:
            add(table, (7, [2]))
    assert [verdict(table, 7, [copy]) for copy in (1, 2, 3)] == [-1, -1, 0]
    assert verdict(table, 8, [3]) is None


def test_a_copy_of_the_same_tokens_is_no_mix_up():
    table, row = StoredChecksums(1, capacity=4), np.array([[1]])
    add(table, (7, [1]))
    assert [table.has_any_of(row, np.array([digest])) for digest in (7, 8)] == [False, True]


def test_a_cleared_table_knows_nothing():
    table = StoredChecksums(2, capacity=4)
    add(table, (7, [1, 2]))
    assert [table.has_any_of(np.array([[9, 9], row])) for row in ([1, 2], [1, 3])] == [True, False]
    table.clear()
    assert (verdict(table, 7, [1, 2]), table.has_any_of(np.array([[1, 2]]))) == (None, False)


def test_a_keys_age_is_that_of_its_oldest_copy(monkeypatch):
    monkeypatch.setattr(stored, "monotonic", iter([100, 110, 130, 170]).__next__)
    table = StoredChecksums(1, capacity=4)
    add(table, (7, [1]))
    add(table, (7, [2]))
    assert table.ages(np.array([7, 8], np.uint64)).tolist() == [60, -np.inf]


def test_the_same_hash_has_another_key_in_each_cache_group():
    hashes = [bytes([value]) * 32 for value in range(3)]
    assert len({int(key) for group in range(4) for key in keys_of(hashes, group)}) == 12


@pytest.mark.parametrize("capacity", [16, 1000])
def test_random_batches_with_many_keys_in_a_bucket(capacity):
    chance, table, copies = random.Random(0), StoredChecksums(1, capacity), defaultdict(set)
    keys = [chance.getrandbits(40) << 24 | chance.randrange(4) for _ in range(100)]
    is_roomy = capacity > 3 * len(keys)
    for _ in range(60):
        batch = [(chance.choice(keys), [chance.randrange(3)]) for _ in range(8)]
        add(table, *batch)
        for key, (copy,) in batch:
            copies[key].add(copy)
        for key in chance.sample(keys, 5):
            found = verdict(table, key, [copy := chance.randrange(4)])
            right = None if not copies[key] else -1 if copy in copies[key] else 0
            assert found == right if is_roomy else found != -1 or right == -1
