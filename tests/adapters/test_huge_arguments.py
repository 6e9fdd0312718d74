"""Arguments that are too deep or too long are refused without being expanded."""

import pytest
import torch

from kvscrub import CacheView, KVScrubError, create_zeroer
from kvscrub.adapters import nesting


def nested(leaf, depth, wrap=lambda inner: [inner]):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def doubled(leaf, depth):
    return nested(leaf, depth, lambda inner: [inner, inner])


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"key": x}], ids=["lists", "dicts"])
def test_caches_nest_1000_deep_and_no_deeper(wrap):
    cache = torch.ones(4, 8)
    create_zeroer(nested(cache, 1000, wrap), 4).clear_all()
    assert not cache.any()
    for depth in (1001, 5000):
        with pytest.raises(KVScrubError, match="caches is nested more than 1,000 deep"):
            create_zeroer(nested(cache, depth, wrap), 4)


def test_a_nesting_that_doubles_at_each_level_is_refused():
    with pytest.raises(KVScrubError, match="caches has more than 262,144 entries"):
        create_zeroer(doubled(torch.ones(4, 8), 900), 4)


def test_a_shared_list_counts_each_time_and_so_does_none(monkeypatch):
    monkeypatch.setattr(nesting, "MAX_ENTRIES", 14)
    assert create_zeroer(doubled(torch.ones(4, 8), 3), 4).bytes_per_block == 32
    with pytest.raises(KVScrubError, match="more than 14 entries"):
        create_zeroer([*doubled(None, 3), None], 4)


@pytest.mark.parametrize(
    "make_value",
    [lambda: nested(1, 5000), lambda: doubled(1, 100), lambda: 10**5000],
    ids=["deep", "doubled", "digits"],
)
def test_an_error_quotes_only_the_start_of_a_value(make_value):
    cache, value = torch.ones(4, 8), make_value()
    for call in (
        lambda: create_zeroer(cache, value),
        lambda: create_zeroer(cache, 4, backend=value),
        lambda: create_zeroer(CacheView(cache, block_dim=value), 4),
        lambda: create_zeroer(CacheView(cache, rows_per_block=value), 4),
        lambda: create_zeroer(cache, 4).zero_block_ids([value]),
    ):
        with pytest.raises(KVScrubError, match=r"^.{,200}$"):
            call()
