import os
from dataclasses import dataclass

import pytest

import kvscrub
from tests.arena import Arena


@dataclass
class Target:
    """A back end on a device."""

    backend: str
    device: str

    def arena(self, size):
        return Arena(size, self.device)

    def zeroer(self, caches, num_blocks):
        return kvscrub.create_zeroer(caches, num_blocks, backend=self.backend)


@pytest.fixture(
    params=[
        pytest.param(Target("torch", "cpu"), id="torch-cpu"),
        pytest.param(Target("cuda", "cpu"), id="cuda-interpreted"),
        pytest.param(Target("torch", "cuda"), id="torch-gpu", marks=pytest.mark.cuda),
        pytest.param(Target("cuda", "cuda"), id="cuda-gpu", marks=pytest.mark.cuda),
        pytest.param(Target("ascend", "npu"), id="ascend", marks=pytest.mark.ascend),
        pytest.param(Target("torch", "npu"), id="torch-ascend", marks=pytest.mark.ascend),
        pytest.param(Target("ascend-310p", "npu"), id="310p", marks=pytest.mark.ascend_310p),
        pytest.param(Target("torch", "npu"), id="torch-310p", marks=pytest.mark.ascend_310p),
    ]
)
def target(request):
    if request.param == Target("cuda", "cpu"):
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("on this machine Triton compiles its kernels")
        from kvscrub.harness.interpreter.speed import speed_up_interpreter

        speed_up_interpreter()
    return request.param
