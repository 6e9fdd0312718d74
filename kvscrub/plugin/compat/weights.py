"""Where vLLM keeps a model's weights and adapters, and which of its settings change KV."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TypeAlias

import torch

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import LoRARequest, Worker
from kvscrub.plugin.compat.versions import leading_numbers

NamedTensors: TypeAlias = Iterator[tuple[str, torch.Tensor]]
FileStamp: TypeAlias = tuple[tuple[str, int, int, int], ...]
"""The name, size, inode and time of the last change of each of an adapter's files."""

CALLS_THAT_ONLY_READ = (
    "compute_weight_checksums",
    "flush_aux_output",
    "get_model_inspection",
    "has_incomplete_weight_update",
    "notify_kv_cache_ready",
    "release_late_interaction_query_cache",
    "set_metrics_level",
    "synchronize_device",
)
"""vLLM and vllm-ascend make these through `collective_rpc`, some for every health check."""

_SETTINGS_THAT_CHANGE_KV = (
    "attention_config.backend",
    "cache_config.cache_dtype",
    "cache_config.mamba_cache_dtype",
    "cache_config.mamba_ssm_cache_dtype",
    "model_config.disable_sliding_window",
)
_WHERE_A_CONFIG_CAME_FROM = ("_name_or_path", "_commit_hash", "transformers_version")
_WEIGHT_FILES = (".bin", ".gguf", ".pt", ".pth", ".safetensors", ".tensors")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SAMPLED_VALUES = 4096
_RESET_TIMES_END = 1e9
"""Reproducible images date every file to 1970 or 1980, and all fine-tunes have the same sizes."""


def model_tensors(worker: Worker) -> NamedTensors:
    """Yield what a checkpoint can set: the parameters, and buffers such as the cache's scales.

    A drafter's are left out, because its KV changes no answer.
    """
    for prefix, module in require(worker, "get_model")().named_modules():
        scratch = module._non_persistent_buffers_set
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and name not in scratch:
                yield f"{prefix}.{name}", tensor.data


def is_update_open(worker: Worker) -> bool:
    """Whether the worker is between `start_weight_update` and `finish_weight_update`."""
    return bool(probes.WEIGHT_UPDATE_ACTIVE.read(worker))


def has_experts_in_other_engines(config: VllmConfig) -> bool:
    return config.parallel_config.data_parallel_size > 1 and require(config, "model_config.is_moe")


def has_weights_outside_parameters(config: VllmConfig) -> bool:
    """MXFP4's Triton kernels delete the experts' parameters, and keep objects of their own."""
    return "mxfp4" in str(require(config, "model_config.quantization"))


def has_no_readable_weight(config: VllmConfig) -> bool:
    """With `--offload-group-size`, a parameter often holds another layer's values."""
    return bool(require(config, "offload_config.prefetch.offload_group_size"))


def identity_of_checkpoint(config: VllmConfig) -> str:
    """Name the checkpoint without reading it. One that cannot be identified gets a random name."""
    with suppress(OSError, ValueError):
        path = _path_of_checkpoint(config)
        # The Hugging Face Hub's cache names a folder after its commit.
        if path.parent.name == "snapshots" and _COMMIT.fullmatch(path.name):
            return path.name
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        found = [(file.name, file.stat()) for file in files if file.suffix in _WEIGHT_FILES]
        if found and all(stat.st_mtime > _RESET_TIMES_END for _, stat in found):
            return repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in found])
    return secrets.token_hex(16)


def sample_of_checkpoint(config: VllmConfig) -> str:
    """Name the checkpoint so that every copy of it has the same name, by each tensor's first row.

    That is enough for an encoder, because training changes every row of its matrices. If there are
    no safetensors files, or one cannot be read, return `identity_of_checkpoint`.
    """
    from safetensors import SafetensorError

    with suppress(OSError, RuntimeError, SafetensorError, ValueError):
        if files := sorted(_path_of_checkpoint(config).glob("[!.]*.safetensors")):
            return _digest_of_first_rows(files)
    return identity_of_checkpoint(config)


def _digest_of_first_rows(files: list[Path]) -> str:
    from safetensors import safe_open

    digest = hashlib.sha256()
    for file in files:
        with safe_open(file, "pt", device="cpu") as tensors:
            # A language model can have tens of thousands of these.
            for name in [name for name in sorted(tensors.keys()) if ".experts." not in name]:
                tensor = tensors.get_slice(name)
                row = tensor[:1] if len(tensor.get_shape()) > 1 else tensors.get_tensor(name)
                digest.update(row.flatten()[:_SAMPLED_VALUES].view(torch.uint8).numpy())
    return digest.hexdigest()


def _path_of_checkpoint(config: VllmConfig) -> Path:
    """A model on the Hugging Face Hub has its folder in the local cache."""
    from huggingface_hub import try_to_load_from_cache

    model, revision = (require(config, f"model_config.{name}") for name in ("model", "revision"))
    if os.path.exists(model):
        return Path(model)
    cached = try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(cached).parent if isinstance(cached, str) else Path(model)


def methods_that_write_weights(worker: Worker) -> Iterator[tuple[object, str]]:
    """Yield the owner and the name of each. A trainer in the same process calls them directly."""
    for owner, probe in (
        (require(worker, "get_model")(), probes.LOAD_WEIGHTS),
        (worker.model_runner, probes.RELOAD_WEIGHTS),
        (worker, probes.UPDATE_WEIGHTS),
        (worker, probes.FINISH_WEIGHT_UPDATE),
    ):
        if probe.exists_on(owner):
            yield owner, probe.name


def lora_manager(worker: Worker) -> object | None:
    has_adapters = require(worker.vllm_config, "lora_config") is not None
    return require(worker.model_runner, "lora_manager") if has_adapters else None


def adapter_tensors(adapter: object) -> NamedTensors:
    """Yield those of a `LoRAModel` that has just been read, before vLLM packs and scales them."""
    layers = {**require(adapter, "loras"), **(probes.MODULES_TO_SAVE.read(adapter) or {})}
    for module, layer in sorted(layers.items()):
        for name, value in sorted(vars(layer).items()):
            if isinstance(value, float | int):
                value = torch.tensor(value, dtype=torch.float64, device="cpu")
            if isinstance(value, torch.Tensor):
                yield f"{module}.{name}", value


def is_read_from_files(adapter: LoRARequest) -> bool:
    """RL frameworks pass an adapter's tensors in a subclass of vLLM's request."""
    from vllm.lora import request

    return type(adapter) is request.LoRARequest


def stamp_of(adapter: LoRARequest) -> FileStamp:
    """It is empty if this machine has no such folder, as for an adapter on the Hugging Face Hub."""
    with suppress(OSError, ValueError), os.scandir(os.path.expanduser(adapter.lora_path)) as files:
        found = [(file.name, file.stat()) for file in files if file.name.startswith("adapter_")]
        return tuple(sorted((name, s.st_size, s.st_ino, s.st_ctime_ns) for name, s in found))
    return ()


def settings_that_change_kv(config: VllmConfig) -> str:
    """Describe them in a way that does not depend on the host, or on the path of the model."""
    settings = _settings_of_model(config)
    settings |= {path: require(config, path) for path in _SETTINGS_THAT_CHANGE_KV}
    # Releases have changed the order of a block's bytes.
    settings["vllm"] = leading_numbers(metadata.version("vllm"))[:2]
    settings["layout"] = probes.CACHE_LAYOUT.read(require(config, "cache_config"))
    # LongRoPE chooses its factors by the engine's longest sequence.
    if "long_factor" in str(settings["model"]):
        settings["max_model_len"] = require(config, "model_config.max_model_len")
    return json.dumps(settings, sort_keys=True, default=str)


def settings_that_change_encoder_outputs(config: VllmConfig) -> str:
    """An encoder and the server that reads its outputs differ in the others that change KV."""
    return json.dumps(_settings_of_model(config), sort_keys=True, default=str)


def _settings_of_model(config: VllmConfig) -> dict[str, object]:
    paths = "model_config.dtype", "model_config.quantization"
    settings = {path: require(config, path) for path in paths}
    settings["model"] = _without_origin(require(config, "model_config.hf_config.to_dict")())
    if multimodal := require(config, "model_config.multimodal_config"):
        settings["processor"] = require(multimodal, "mm_processor_kwargs")
        settings["images"] = _without_origin(
            require(config, "model_config.hf_image_processor_config")
        )
    return settings


def _without_origin(value: object) -> object:
    if not isinstance(value, dict):
        return value
    kept = value.keys() - _WHERE_A_CONFIG_CAME_FROM
    return {str(name): _without_origin(value[name]) for name in kept}
