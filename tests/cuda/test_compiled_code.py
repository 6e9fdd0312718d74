"""What the kernels compile to. Compiling needs no GPU."""

import json
import os
import subprocess
import sys

PROGRAM = r"""
import json, re, triton
from triton.backends.compiler import GPUTarget
from kvscrub.cuda import kernels, stale_kernels, zeroer

accesses = {}
for kernel in (*zeroer._KERNELS, stale_kernels.zero_stale_runs):
    types = dict.fromkeys(kernels.run_time_parameters(kernel.fn), "i64") | {"RAGGED": "constexpr"}
    source = triton.compiler.ASTSource(kernel, types, {"RAGGED": True})
    code = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
    accesses[kernel.__name__] = sorted(set(re.findall(r"(?:ld|st)\.global\S*", code)))
print(json.dumps(accesses))
"""


def test_even_unaligned_pages_are_written_16_bytes_at_a_time():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)
    accesses = json.loads(output)

    assert "ld.global.v4.b32" in accesses.pop("flag_dirty_blocks")
    assert len(accesses) == 5
    for instructions in accesses.values():
        stores = [instruction for instruction in instructions if instruction.startswith("st")]
        assert stores == ["st.global.b8", "st.global.v4.b32"]
