"""What kvscrub probes for is in this release's source, so that a rename cannot pass for absence."""

import pytest

from kvscrub.plugin.compat import connector_probes, entry_points, features, probes
from kvscrub.plugin.compat.engine import cache_groups_of
from tests import sources
from tests.engines.releases import RELEASE

pytestmark = pytest.mark.hooks

PROBES = sources.probes_in(probes) | sources.probes_in(connector_probes)
PROBES |= {f"entry point {name}": one for name, one in sources.probes_in(entry_points).items()}


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_is_defined_where_it_says(name):
    sources.assert_defined_where_it_says(PROBES[name])


@pytest.mark.parametrize(
    ("feature", "since"),
    [
        (features.scheduler_counts_tokens_in_flight, (0, 26)),
        pytest.param(
            features.offloading_loads_wait_for_compute,
            (0, 28),
            marks=pytest.mark.skipif(RELEASE >= (0, 36), reason="the connector has a flag for it"),
        ),
        (features.mamba_decodes_padded_prompts, (0, 30)),
    ],
)
def test_a_feature_is_found_in_just_the_releases_that_have_it(cpu_host, feature, since):
    assert cpu_host.run(feature) == (since <= RELEASE)


def test_the_longest_hit_of_any_group_is_found_in_just_the_releases_that_take_it(cpu_host):
    is_found = cpu_host.run(features.scheduler_takes_longest_hit_of_any_group)
    assert is_found == ((0, 24) <= RELEASE <= (0, 26))


def groups_read_from_vllms_hashes(groups):
    from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

    return cache_groups_of(make_block_hash_with_group_id(b"hash", i) for i in groups).tolist()


def test_a_block_hash_ends_with_its_cache_group(cpu_host):
    assert cpu_host.run(groups_read_from_vllms_hashes, [0, 1, 300]) == [0, 1, 300]
