"""What the installed Triton's own native launcher hands to the driver. It needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = r"""
import gc, os, sys, weakref, triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher
from kvscrub.cuda import kernels, launcher

# So that the many functions of the driver that no launch calls may be missing.
sys.setdlopenflags(os.RTLD_LAZY)
triton.runtime.driver.set_active(CudaDriver())
for kernel, constants in (kernels.zero_listed_blocks, {"RAGGED": True}), (kernels.fetch_ids, {}):
    names = kernels.run_time_parameters(kernel.fn)
    types = dict.fromkeys(names, "i64") | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, types, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    compiled._run, compiled.function = CudaLauncher(source, compiled.metadata), len(names)
    launch = launcher._bypass_dispatcher(compiled, len(names), tuple(constants.values()))

    compiled = weakref.ref(compiled)
    gc.collect()
    assert compiled() is not None, "Triton may unload the kernel"
    launch((70_000, 32, 1), 77, (2**40, -1, 30, 40)[: len(names)])
"""


@pytest.mark.hooks
def test_the_driver_gets_the_grid_the_stream_and_every_argument(tmp_path):
    import triton

    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    source = Path(__file__).with_name("recording_driver.c")
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.check_call(["cc", "-I", headers, source, *library])
    folders = dict.fromkeys(
        ["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"], tmp_path
    )
    environment = os.environ | folders | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)

    grid_threads_and_stream = [70_000, 32, 1, 128, 77]
    assert [json.loads(line) for line in output.splitlines()] == [
        [*grid_threads_and_stream, 2**40, -1, 30],
        [*grid_threads_and_stream, 2**40, -1, 30, 40],
    ]
