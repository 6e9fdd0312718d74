"""The readers behind `checksum_blocks`, as a worker uses them: with groups, parts and NaN flags."""

from array import array

import numpy as np
import pytest
import torch

from kvscrub.adapters import checksums
from kvscrub.adapters.checksums import Part, keys_of
from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.layout import plan_layout
from kvscrub.adapters.non_finite import NON_FINITE_BITS

BLOCKS = 4


def reader_of(target, parts_by_group):
    """Each part is a tensor on the host, and then what to do with it."""
    groups = {
        group: [Part(plan_layout(t.to(target.device), len(t)), *rest) for t, *rest in parts]
        for group, parts in parts_by_group.items()
    }
    zeroer = target.zeroer(torch.ones(1, 16).to(target.device), 1)
    layouts = (part.layout for parts in groups.values() for part in parts)
    return zeroer.reader_class(groups, next(layouts).device)


def start(reader, ids_by_group):
    return reader.start({group: array("I", ids) for group, ids in ids_by_group.items()})


def by_definition(*rows):
    """The module's docstring, in Python's own integers."""
    data = b"".join(bytes(row.view(torch.uint8)) + bytes(-row.nbytes % 4) for row in rows)
    total = 0
    for position, word in enumerate(memoryview(data).cast("I"), 1):
        key = position * 0x9E3779B1 % 2**32
        total += word * ((key ^ key >> 15) * 0x85EBCA6B % 2**32)
    return (total + 2**63) % 2**64 - 2**63


def test_keys_are_distinct_and_not_zero():
    assert all(factor % 2 for factor in checksums.KEY_FACTORS), "so each step is one to one"
    keys = np.concatenate([keys_of(0, 1 << 18), keys_of(2**32 - 1000, 1000)])
    assert (keys[0], len(np.unique(keys))) == (0, len(keys))
    with pytest.raises(UnsafeLayoutError, match="16 GiB"):
        keys_of(2**32 - 1000, 1001)


@pytest.mark.parametrize("width", [1032, 1031])
def test_each_part_is_summed_or_searched_as_it_says(target, width, monkeypatch):
    monkeypatch.setattr(checksums, "_MAX_STAGED_BYTES", 3 * 3 * 2 * width)
    both, searched, summed = (torch.randn(BLOCKS, width).half() for _ in range(3))
    both[0, -1] = searched[1, 0] = summed[2, 7] = torch.inf
    parts = [(searched, False, torch.float16), (both, True, torch.float16), (summed,)]
    reader = reader_of(target, {3: parts, 1: [(summed,)]})

    # All are queued before any is answered, and the last uses the records of the first again.
    waits = [start(reader, {1: [2], 7: [0], 3: ids}) for ids in ([3, 2, 1, 0], [1])]
    answers = [wait() for wait in waits] + [start(reader, {3: [3, 3, 2]})()]
    sums = [by_definition(both[at], summed[at]) for at in range(BLOCKS)]
    first = [by_definition(summed[2]), 0]
    assert [one.tolist() for one, _ in answers] == [
        first + sums[::-1],
        [*first, sums[1]],
        [sums[3], sums[3], sums[2]],
    ]
    assert [np.flatnonzero(flags).tolist() for _, flags in answers] == [[4, 5], [2], []]


@pytest.mark.parametrize("dtype", NON_FINITE_BITS, ids=str)
def test_a_nan_is_found_in_each_place_of_a_word_and_nothing_else_is(target, dtype):
    if target.device == "npu" and dtype not in (torch.float16, torch.float32):
        pytest.skip("not every Ascend chip has this dtype")
    # Every sign and exponent, beside values whose bits could carry into their neighbours.
    halves = torch.arange(-(1 << 15), 1 << 15, 61, dtype=torch.int16)[:1024]
    values = torch.cat([halves, halves.flip(0), halves ^ 0x7F]).view(dtype)
    finite = values.view(torch.uint8).view(len(values), -1)[values.float().isfinite()]
    blocks = finite[: len(finite) // 16 * 16].flatten().repeat(5, 1).view(dtype)
    blocks[1:].diagonal().copy_(torch.full([4], torch.nan).to(dtype))
    _, flags = start(reader_of(target, {0: [(blocks, True, dtype)]}), {0: range(5)})()
    assert flags.tolist() == [False, True, True, True, True]
