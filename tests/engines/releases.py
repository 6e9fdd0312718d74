from contextlib import contextmanager
from importlib.metadata import version

import pytest

RELEASE = tuple(int(part) for part in version("vllm").split(".")[:2])
RUNNERS = ["V2"] if RELEASE >= (0, 34) else ["V1", "V2"]

# The default, where it can be had: later releases are built for a newer torch than some hosts have,
# and compile only on their own. The graphs that matter are there either way.
FULL_GRAPHS = {"enforce_eager": False} | (
    {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    if RELEASE > (0, 26)
    else {}
)

# Before 0.35 a hybrid must ask for the mode of prefix caching that all of them support.
ALIGNED_STATE = {"mamba_cache_mode": "align"} if RELEASE < (0, 35) else {}

CACHE_LAYOUTS = (
    ["LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"] if RELEASE >= (0, 29) else ["NHD", "HND"]
)
# With the bytes that one value takes.
PER_TOKEN_SCALES = {"int8_per_token_head": 1, "fp8_per_token_head": 1} | (
    {"int4_per_token_head": 0.5} if RELEASE >= (0, 26) else {}
)

needs_0_35 = pytest.mark.skipif(RELEASE < (0, 35), reason="this release has no such feature")
needs_0_36 = pytest.mark.skipif(RELEASE < (0, 36), reason="this release has no such feature")


def selecting(runner):
    """The environment that makes vLLM use a runner."""
    return {} if len(RUNNERS) == 1 else {"VLLM_USE_V2_MODEL_RUNNER": str(int(runner == "V2"))}


def has_graph_fault(runner):
    return runner == "V1" or RELEASE < (0, 28)


def skip_unless_served(model, runner):
    kind = model.removeprefix("doubled_")
    first_release = {"mamba2_hybrid": (0, 25), "mamba2_only": (0, 26)}.get(kind, RELEASE)
    if runner == "V2" and first_release > RELEASE:
        pytest.skip("this release's V2 runner cannot serve the model")


@contextmanager
def layouts_from_the_environment():
    """vLLM reads them once in a process, and on some processors overwrites the convolution's."""
    from vllm import envs
    from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
    from vllm.v1.attention.backends import utils

    def forget():
        envs.disable_envs_cache()
        get_conv_state_layout.cache_clear()
        if hasattr(utils, "get_kv_cache_layout"):
            utils.get_kv_cache_layout.cache_clear()

    forget()
    get_conv_state_layout()
    try:
        yield
    finally:
        forget()
