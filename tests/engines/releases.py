from importlib.metadata import version

import pytest

RELEASE = tuple(int(part) for part in version("vllm").split(".")[:2])
RUNNERS = ["V2"] if RELEASE >= (0, 34) else ["V1", "V2"]

needs_0_35 = pytest.mark.skipif(RELEASE < (0, 35), reason="this release has no such feature")


def selecting(runner):
    """The environment that makes vLLM use a runner."""
    return {} if len(RUNNERS) == 1 else {"VLLM_USE_V2_MODEL_RUNNER": str(int(runner == "V2"))}
