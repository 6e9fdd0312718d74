"""What the kernels compile to. Compiling needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = r"""
import json, re, triton
from triton.backends.compiler import GPUTarget
from kvscrub.cuda import kernels, logits_kernel, stale_kernels, zeroer

def accesses_of(kernel, constants, **options):
    types = dict.fromkeys(kernels.run_time_parameters(kernel.fn), "i64")
    types |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, types, constants)
    code = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm["ptx"]
    return re.findall(r"(?:ld|st)\.global\S*|bar\.sync", code)

accesses = {
    kernel.__name__: accesses_of(kernel, {} if kernel is kernels.fetch_ids else {"RAGGED": True})
    for kernel in (*zeroer.KERNELS, stale_kernels.zero_stale_runs)
}
for tiles, ragged in [(1, False), (4, False), (4, True)]:
    constants = {"TILES": tiles, "TILE_BYTES": 4096 // tiles, "RAGGED": ragged}
    accesses[f"read {tiles} {ragged}"] = accesses_of(kernels.read_blocks, constants, num_warps=1)
for wide in (False, True):
    constants = {"WIDE": wide, "RAGGED": False, "INDIRECT": False}
    accesses[f"logits {wide}"] = accesses_of(logits_kernel.replace_nan_logits, constants)
accesses_of(logits_kernel.replace_nan_logits, {"WIDE": False, "RAGGED": True, "INDIRECT": True})
accesses_of(logits_kernel.set_graph_inputs, {})
print(json.dumps(accesses))
"""


@pytest.fixture(scope="module")
def accesses():
    """Each kernel's loads, stores and barriers, in order."""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment))


def test_even_unaligned_pages_are_written_16_bytes_at_a_time(accesses):
    writers = [accesses[name] for name in accesses if name.startswith("zero")]
    assert len(writers) == 5
    for instructions in writers:
        stores = {instruction for instruction in instructions if instruction.startswith("st")}
        assert stores == {"st.global.b8", "st.global.v4.b32"}


def test_scans_read_16_bytes_at_a_time(accesses):
    assert "ld.global.v4.b32" in accesses["flag_dirty_blocks"]
    # Each of 32 threads has eight vectors of a program's 4 KiB.
    for tiles in (1, 4):
        assert accesses[f"read {tiles} False"].count("ld.global.v4.b32") == 8
    assert "ld.global.b8" in accesses["read 4 True"]


def test_logits_are_read_16_bytes_at_a_time(accesses):
    for wide in (False, True):
        loads = {one for one in accesses[f"logits {wide}"] if one.startswith("ld")}
        assert loads == {"ld.global.v4.b32"}


def test_the_sequence_number_waits_for_every_warps_ids(accesses):
    assert accesses["fetch_ids"][-2:] == ["bar.sync", "st.global.b32"]
