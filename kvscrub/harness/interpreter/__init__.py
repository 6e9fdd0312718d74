"""A vLLM platform for machines with no accelerator: CPU tensors, and Triton's interpreter.

The scheduler, the model runner and the GPU kernels are vLLM's own. kvscrub's metadata does not
name this platform, so only processes started with `interpreter_environment` can find it.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PLUGIN = "kvscrub_interpreter"

ENGINE_DEFAULTS: dict[str, Any] = {
    # The interpreter has no bfloat16 arithmetic, and the GDN kernels refuse float32.
    "dtype": "float16",
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 4,
    # A stated size spares a profiling run. The count of blocks is what sizes the cache.
    "kv_cache_memory_bytes": 64 << 20,
    "num_gpu_blocks_override": 128,
}


def interpreter_environment(environment: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Extend `environment` so that vLLM picks this platform. Writes metadata under `scratch`."""
    metadata = scratch / "platform" / f"{_PLUGIN}-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        f"[vllm.platform_plugins]\n{_PLUGIN} = {__name__}:platform_class\n"
    )
    search_path = filter(None, [str(metadata.parent), environment.get("PYTHONPATH")])
    extended = {
        **environment,
        "PYTHONPATH": os.pathsep.join(search_path),
        "TRITON_INTERPRET": "1",
        # Autotuning needs a device to time.
        "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
        # Unless this is set and empty, vLLM turns Triton off on finding no driver.
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        # Else the n-gram drafter gives torch more threads too, which spin beside another engine.
        "NUMBA_NUM_THREADS": "1",
    }
    # With `cpu` here, vLLM would skip platform plugins.
    extended.pop("VLLM_TARGET_DEVICE", None)
    if "VLLM_PLUGINS" in extended:
        extended["VLLM_PLUGINS"] += f",{_PLUGIN}"
    return extended


def platform_class() -> str:
    return f"{__name__}.platform.InterpreterPlatform"
