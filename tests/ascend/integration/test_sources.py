"""kvscrub's probes and safe classes, against the source of this release of vllm-ascend."""

import pytest

from kvscrub.ascend.integration import probes
from kvscrub.ascend.integration.safe_classes import SAFE_CACHE_CLASSES
from tests import sources

pytestmark = [
    pytest.mark.hooks,
    pytest.mark.skipif(
        not sources.VLLM_ASCEND_WHEEL.is_dir(), reason="no vllm-ascend is tested with this vLLM"
    ),
]

PROBES = sources.probes_in(probes)
NOT_SAFE = {
    "AscendStoreHiSparseResidentManager",
    "AscendStoreHiSparseResidentSpec",
    # An abstract class, and a wrapper of other specs.
    "AscendPackedAttentionSpec",
    "UniformTypeKVCacheSpecs",
}


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_is_defined_where_it_says(name):
    sources.assert_defined_where_it_says(PROBES[name])


def test_each_cache_class_is_either_safe_or_known_not_to_be():
    classes = sources.cache_classes("vllm", "vllm_ascend")
    classes = {name for name in classes if name.startswith("vllm_ascend.")}
    assert "vllm_ascend.core.kv_cache_interface.AscendMLAAttentionSpec" in classes
    not_safe = {name for name in classes if name.rpartition(".")[2] in NOT_SAFE}
    assert classes - SAFE_CACHE_CLASSES == not_safe
