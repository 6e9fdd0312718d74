"""Makes every call of the `rocm` back end with an MI300 as Triton's target, and prints the result.

Triton's dispatcher and compiler are real. The driver records, and runs nothing. Whoever runs this
sets `torch.version.hip` first, because the limits of a launch are fixed on import.
"""

import json
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvscrub.adapters.layout import MAX_BLOCKS, plan_layout
from kvscrub.adapters.stale_rows import StaleRows
from kvscrub.adapters.views import resolve_views
from kvscrub.cuda import kernels, launcher, logits_kernel, tiles
from kvscrub.cuda.reader import find_non_finite
from kvscrub.cuda.rocm import RocmLogitsGuard, RocmZeroer
from kvscrub.cuda.stale import plan_stale_clear

BLOCKS = 40
launches, compiled = [], []


def recording_launcher(source, metadata):
    def launch(x, y, z, *rest):
        launches.append([metadata.name, metadata.num_warps * metadata.warp_size, [x, y, z]])

    return launch


def load_binary(name, binary, shared_memory, device):
    return object(), object(), 0, 0, 1024


def describe_variants():
    return [
        {"name": one.name, "assembly": one.asm["amdgcn"], "ir": one.asm["ttgir"]}
        for kernel in set(compiled)
        for one in kernel.device_caches[0][0].values()
    ]


def make_every_call():
    rows = StaleRows(torch.tensor([False, True]), torch.tensor([1, 2]))
    for cache in (torch.ones(BLOCKS, 16), torch.ones(BLOCKS, 17)):
        layout = plan_layout(cache, BLOCKS)
        zeroer = RocmZeroer("rocm", layout)
        zeroer.warmup()
        warm = len(compiled)
        for count in (1, 16, 33):
            zeroer.zero_block_ids(range(count))
        zeroer.clear_stale_states(*rows)
        zeroer.clear_all()
        zeroer.dirty_block_ids()
        assert len(compiled) == warm, "a kernel was compiled after the warm-up"
        plan_stale_clear(layout)(rows)
        zeroer.checksum_blocks(range(BLOCKS))
        find_non_finite(*resolve_views(cache, BLOCKS), np.arange(BLOCKS))
    RocmZeroer("rocm", plan_layout(torch.ones(2, 4096), 2)).checksum_blocks([1])
    # Many short ranges, in memory that is never touched.
    scattered = torch.empty(128, 1 << 18, 2, dtype=torch.uint8)[:, :, 0]
    zeroer = RocmZeroer("rocm", plan_layout(scattered, 128))
    zeroer.zero_block_ids(range(32))
    zeroer.zero_block_ids(range(128))
    zeroer.clear_all()
    zeroer.dirty_block_ids()
    zeroer.checksum_blocks(range(128))
    RocmLogitsGuard(cache.device).replace_and_flag_nans(cache)
    # The only kernels that this back end does not use.
    launcher.compile_kernel(kernels.fetch_ids)
    launcher.compile_kernel(logits_kernel.set_graph_inputs)


def main():
    del launcher._bypass_dispatcher
    utils = SimpleNamespace(
        load_binary=load_binary,
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 64 << 10},
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("hip", "gfx942", 64),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=recording_launcher,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.jit_function)
    make_every_call()
    largest = [launcher.split_blocks(tiles.MAX_TILES, 3), launcher.split_blocks(1, MAX_BLOCKS, 64)]
    grids = [grid for split in largest for _, _, grid in split]
    print(json.dumps({"launches": launches, "grids": grids, "variants": describe_variants()}))
