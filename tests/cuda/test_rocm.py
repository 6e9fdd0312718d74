"""The `rocm` back end, with no AMD GPU: compiled for an MI300, and run under the interpreter."""

import json
import math
import os
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
import triton

from kvscrub import KVScrubError
from kvscrub.adapters.layout import plan_layout
from kvscrub.adapters.selection import backend_for, select_backend
from kvscrub.commands.conformance.suite.arena import Arena
from kvscrub.cuda import kernels, logits, logits_kernel, staging, stale_kernels
from kvscrub.cuda.rocm import RocmLogitsGuard, RocmZeroer
from kvscrub.cuda.zeroer import CudaZeroer
from tests.cuda.test_grids import needs_interpreter
from tests.engines import scenarios
from tests.engines.host import ROOT, HostError

GPU = torch.device("cuda", 0)
THREADS = 256
"""In one program."""


@pytest.fixture
def amd(monkeypatch):
    """A ROCm build of torch, and a Triton that compiles."""
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(kernels, "INTERPRETED", False)


def test_an_amd_gpu_gets_the_kernels_with_their_label(amd):
    choice = select_backend(GPU)
    assert choice.backend == "rocm"
    assert "compiled, not run" in choice.reason


UNUSABLE_TRITONS = {
    "not installed": lambda patches: patches.setitem(sys.modules, "triton", None),
    "3.4.0 is older than 3.6": lambda patches: patches.setattr(triton, "__version__", "3.4.0"),
    "TRITON_INTERPRET=1": lambda patches: patches.setattr(kernels, "INTERPRETED", True),
    "ImportError": lambda patches: patches.delattr(kernels, "INTERPRETED"),
}


@pytest.mark.parametrize("cause", UNUSABLE_TRITONS)
def test_without_a_usable_triton_it_gets_torch_and_says_why(amd, monkeypatch, cause):
    UNUSABLE_TRITONS[cause](monkeypatch)
    choice = select_backend(GPU)
    assert choice.backend == "torch"
    assert cause in choice.reason
    with pytest.raises(KVScrubError, match=cause):
        select_backend(GPU, "rocm")


def test_the_name_cuda_gets_the_same_code_on_an_amd_gpu(amd, monkeypatch):
    backend = backend_for(GPU, "cuda")
    assert backend.name == "cuda"
    assert (backend.load(), backend.load_logits_guard()) == (RocmZeroer, RocmLogitsGuard)
    monkeypatch.setattr(triton, "__version__", "3.4.0")
    with pytest.raises(KVScrubError, match=r"older than 3\.6"):
        select_backend(GPU, "cuda")


def test_an_nvidia_gpu_gets_none_of_it(amd, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    backend = backend_for(GPU, None)
    assert (backend.load(), backend.load_logits_guard()) == (CudaZeroer, logits.CudaLogitsGuard)
    with pytest.raises(KVScrubError, match="rocm back end cannot serve cuda:0: it needs an AMD"):
        select_backend(GPU, "rocm")


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=needs_interpreter), pytest.param("cuda", marks=pytest.mark.cuda)],
)
def test_no_kernel_needs_pinned_memory(monkeypatch, device):
    """An NVIDIA GPU can run these classes too, which tries their copies on a real stream."""
    monkeypatch.delattr(staging, "ring")
    monkeypatch.delattr(logits, "_flag_slots")
    arena = Arena(40 * 21, device)
    view = arena.view((40, 21))
    zeroer = RocmZeroer("rocm", plan_layout(view, 40))
    zeroer.warmup()
    zeroer.zero_block_ids(range(3, 36))
    arena.assert_cleared_exactly([view], 40, range(3, 36))

    values = torch.tensor([[1, torch.nan], [-torch.inf, 2], [torch.inf, 3]], device=device)
    guard = RocmLogitsGuard(values.device)
    flags = [guard.replace_and_flag_nans(one) for one in (values.clone().T, values)]
    torch.get_device_module(device).synchronize()
    assert [one.tolist() for one in flags] == [[True, True], [True, False, True]]
    assert values.tolist() == [[1, 0], [-torch.inf, 2], [0, 3]]


def start_with_launches_that_do_nothing(model, options):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(RocmZeroer, "_launch", lambda *arguments: None)
        with scenarios.engine(model, options):
            pass


@needs_interpreter
def test_the_self_test_stops_start_up_if_a_clear_goes_wrong(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    rocm_by_name = {"KVSCRUB_BACKEND": "rocm"}
    with pytest.raises(HostError, match=r"self-test failed.*not zero.*KVSCRUB_BACKEND=torch"):
        cpu_host.run(start_with_launches_that_do_nothing, *arguments, environment=rocm_by_name)


@pytest.fixture(scope="module")
def gfx942():
    program = "import torch; torch.version.hip = '7.0'; import tests.cuda.gfx942 as it; it.main()"
    command = [sys.executable, "-c", program]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))


def test_every_kernel_compiles_and_goes_through_the_public_launcher(gfx942):
    modules = kernels, stale_kernels, logits_kernel
    members = [member for module in modules for member in vars(module).values()]
    names = {
        member.__name__
        for member in members
        if isinstance(member, type(kernels.fetch_ids)) and kernels.run_time_parameters(member.fn)
    }
    variants = {"read_blocks": 3, "replace_nan_logits": 4}
    variants |= {"fetch_ids": 1, "set_graph_inputs": 1}
    compiled = Counter(variant["name"] for variant in gfx942["variants"])
    assert compiled == dict.fromkeys(names, 2) | variants
    assert all("gfx942" in variant["assembly"] for variant in gfx942["variants"])

    assert {threads for _, threads, _ in gfx942["launches"]} == {THREADS, 64}
    with_work = {name for name, _, grid in gfx942["launches"] if math.prod(grid) > 1}
    assert with_work == names - {"fetch_ids", "set_graph_inputs"}


def test_no_launch_has_2_to_the_32_threads(gfx942):
    grids = gfx942["grids"] + [grid for _, _, grid in gfx942["launches"]]
    assert 2**31 <= max(map(math.prod, grids)) * THREADS < 2**32


def test_blocks_are_written_16_bytes_at_a_time(gfx942):
    writers = [variant for variant in gfx942["variants"] if variant["name"].startswith("zero")]
    assert len(writers) == 10
    for variant in writers:
        stores = re.findall(r"\b(?:global|buffer|flat)_store_(\w+)", variant["assembly"])
        assert set(stores) - {"byte"} == {"dwordx4"}


def test_blocks_are_read_16_bytes_at_a_time_and_summed_by_one_atomic_addition(gfx942):
    readers = [one["assembly"] for one in gfx942["variants"] if one["name"] == "read_blocks"]
    aligned = [code for code in readers if "load_ubyte" not in code]
    assert len(aligned) == 2
    assert all(code.count("_load_dwordx4") >= 4 for code in aligned)
    assert all(re.findall(r"global_atomic_(\w+)", code) == ["add_x2"] for code in readers)


def test_a_buffer_access_has_only_the_place_in_the_tile_as_its_offset(gfx942):
    """Such an offset has 32 bits, which is too few for a block's place in the cache."""
    checked = 0
    for variant in gfx942["variants"]:
        for offset in re.findall(r"\.buffer_(?:load|store) .*?\[(%\w+)\]", variant["ir"]):
            assert f"{offset} = tt.make_range" in variant["ir"], variant["name"]
            checked += 1
    assert checked
