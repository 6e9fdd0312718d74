"""What the kernels compile to. Compiling needs no GPU."""

import json
import os
import subprocess
import sys

PROGRAM = r"""
import json, re, triton
from triton.backends.compiler import GPUTarget
from kvscrub.cuda import kernels, stale_kernels, zeroer

def accesses_of(kernel, constants):
    types = dict.fromkeys(kernels.run_time_parameters(kernel.fn), "i64")
    types |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, types, constants)
    code = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
    return sorted(set(re.findall(r"(?:ld|st)\.global\S*", code)))

accesses = {
    kernel.__name__: accesses_of(kernel, {"RAGGED": True})
    for kernel in (*zeroer._KERNELS, stale_kernels.zero_stale_runs)
}
scan = kernels.flag_non_finite_blocks
for width in (1, 2, 4):
    for ragged in (False, True):
        constants = {"WIDTH": width, "RAGGED": ragged}
        accesses[f"scan {width} {ragged}"] = accesses_of(scan, constants)
print(json.dumps(accesses))
"""


def test_even_unaligned_pages_are_written_16_bytes_at_a_time():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)
    accesses = json.loads(output)

    assert "ld.global.v4.b32" in accesses.pop("flag_dirty_blocks")
    for width in (1, 2, 4):
        assert "ld.global.v4.b32" in accesses.pop(f"scan {width} False")
        assert "st.global.b8" in accesses.pop(f"scan {width} True")
    assert len(accesses) == 5
    for instructions in accesses.values():
        stores = [instruction for instruction in instructions if instruction.startswith("st")]
        assert stores == ["st.global.b8", "st.global.v4.b32"]
