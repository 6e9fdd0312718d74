"""Every cache spec and manager of this release has been judged safe to clear, or not."""

import pytest

from kvscrub.plugin.compat.safe_classes import SAFE_CACHE_CLASSES
from tests import sources

pytestmark = pytest.mark.hooks

NOT_SAFE = {
    # Their low blocks hold keys and values that the model writes once.
    "SinkFullAttentionManager",
    "SinkFullAttentionSpec",
    # They move pages between the device's pool and one on the host.
    "HiSparseDeviceManager",
    "HiSparseHostManager",
    "HiSparseHotManager",
    "HiSparseHotPageSpec",
    "HiSparseHotSpec",
    "HiSparsePageSpec",
    "HiSparseResidentManager",
    "HiSparseResidentSpec",
    "HiSparseSourceManager",
    "_HiSparseAuxiliaryManager",
    # No layer has this spec. kvscrub looks at the specs that it wraps.
    "UniformTypeKVCacheSpecs",
    # No layer has these either. They describe the parts of another spec's page.
    "ComponentSpec",
    "ConvComponentSpec",
    "MultiComponentSpec",
}


def test_each_class_is_either_safe_or_known_not_to_be():
    classes = sources.cache_classes("vllm")
    assert "vllm.v1.core.single_type_kv_cache_manager.SinkFullAttentionManager" in classes
    not_safe = {name for name in classes if name.rpartition(".")[2] in NOT_SAFE}
    assert classes - SAFE_CACHE_CLASSES == not_safe
