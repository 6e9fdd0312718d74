"""vllm-ascend's record for the plugin."""

from importlib import import_module

from kvscrub.ascend.integration.connectors import CONNECTORS
from kvscrub.ascend.integration.safe_classes import CONSTANT_CACHE_SPECS, SAFE_CACHE_CLASSES
from kvscrub.ascend.integration.settings import SETTINGS
from kvscrub.ascend.integration.versions import check_release
from kvscrub.ascend.soc import Soc, detect_soc
from kvscrub.integration.runner import RunnerAdapter
from kvscrub.integration.vendor import Integration, TinyHybrid


def _load_runner_adapter() -> type[RunnerAdapter]:
    if detect_soc() is Soc.ASCEND_310P:
        from kvscrub.ascend.integration.runner_310p import RunnerAdapter310P

        return RunnerAdapter310P
    from kvscrub.ascend.integration.runner_a2 import RunnerAdapterA2

    return RunnerAdapterA2


def _tiny_hybrid() -> TinyHybrid:
    """Choose GDN, because vllm-ascend has no Mamba2 kernels.

    A 310P computes in float16 only. Its cache is kept small, because reading one block there
    converts the whole tensor's format.
    """
    for_310p = {
        "dtype": "float16",
        "mamba_ssm_cache_dtype": "float16",
        "num_gpu_blocks_override": 64,
    }
    return TinyHybrid("GDN", for_310p if _is_built_for_310p() else {})


def _is_built_for_310p() -> bool:
    """Ask vllm-ascend's build, and not the NPU, because the caller may go on to fork workers."""
    try:
        build_info = import_module("vllm_ascend._build_info")
    except ImportError:
        # No engine can start then, and vLLM says why.
        return False
    return vars(build_info).get("__device_type__") == "_310P"


INTEGRATION = Integration(
    settings=SETTINGS,
    load_runner_adapter=_load_runner_adapter,
    safe_cache_classes=SAFE_CACHE_CLASSES,
    constant_cache_specs=CONSTANT_CACHE_SPECS,
    connectors=CONNECTORS,
    has_own_prefix_lookup=True,
    tiny_hybrid=_tiny_hybrid,
    check_release=check_release,
)
