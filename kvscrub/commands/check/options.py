"""What the check changes or refuses in a server's engine options, before any engine starts."""

import uuid
from collections.abc import Iterable
from typing import Any

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.check.object_store import PrivateObjectStore, uses_object_store
from kvscrub.harness.engine_flags import as_flags
from kvscrub.harness.interpreter import ENGINE_DEFAULTS

# These would join the user's other machines, or send them the check's prompts and poison.
_SHARED_PREFIXES = ("data_parallel_", "ec_", "master_")
_SHARED = {
    "collect_detailed_traces",
    "enable_elastic_ep",
    "kv_events_config",
    "mm_shm_cache_buffer_name",
    "model_share_config",
    "nnodes",
    "node_rank",
    "otlp_traces_endpoint",
}
# The check writes a NaN into the weights, so it must share them with no other process.
_SHARED_LOAD_FORMATS = {"ipc_cache", "model_share", "modelexpress"}
_LOADER = {"load_format", "model_loader_extra_config"}
OBJECT_STORE_FLAG = "--aux-output-config.object_store"
_CONNECTOR = {"kv_transfer_config", "kv_offloading_size", "kv_offloading_backend"}

_HOST_MEMORY_CONNECTORS = {"OffloadingConnector", "SimpleCPUOffloadConnector"}
_HOST_MEMORY_CHOICES = {"spec_name": "CPUOffloadingSpec", "kv_offload_backend": "cpu"}
_HOST_MEMORY_KEYS = {
    "block_size",
    "cpu_bytes_to_use",
    "cpu_bytes_to_use_per_rank",
    "eviction_policy",
    "lazy_offload",
    "max_tracker_size",
    "num_cpu_blocks",
    "offload_prompt_only",
    "store_threshold",
    "store_trigger",
}
"""Any other key of `kv_connector_extra_config` might name a disk or another machine."""


def drop_shared_options(arguments: Any) -> list[str]:
    """Reset each option through which an engine would reach anything that outlives it.

    Returns the flags of those that were set.
    """
    names = {
        name for name in vars(arguments) if name in _SHARED or name.startswith(_SHARED_PREFIXES)
    }
    if not _stores_only_in_host_memory(arguments):
        names |= _CONNECTOR
    elif arguments.kv_transfer_config is not None:
        # The id names the store's file in /dev/shm, which a running server may have open.
        arguments.kv_transfer_config.engine_id = str(uuid.uuid4())
    if arguments.load_format in _SHARED_LOAD_FORMATS:
        names |= _LOADER
    return _reset(arguments, names) + _replace_object_store(arguments)


def fit_to_interpreter(arguments: Any) -> list[str]:
    """Reset the options that an engine on the CPU cannot honour, and return their flags."""
    # vLLM offloads only from an accelerator.
    flags = _reset(arguments, _CONNECTOR)
    # Half the cache leaves room for the null block and a second group.
    if arguments.max_model_len > arguments.num_gpu_blocks_override * arguments.block_size // 2:
        arguments.max_model_len = ENGINE_DEFAULTS["max_model_len"]
        flags += as_flags(["max_model_len"])
    return flags


def has_dropped_connector(ignored_flags: Iterable[str]) -> bool:
    return not set(as_flags(_CONNECTOR)).isdisjoint(ignored_flags)


def refuse_unsupported_model(arguments: Any) -> None:
    model = arguments.create_model_config()
    if model.is_encoder_decoder:
        raise InvalidValueError(
            f"{model.model} is an encoder-decoder model, for which the check has no input; "
            "serve it, and run `kvscrub status` to see whether it is protected"
        )
    if model.attn_type == "encoder_only":
        raise InvalidValueError(
            f"{model.model} is an encoder-only model: it has no KV cache, so there is nothing to "
            "clear or check"
        )


def _reset(arguments: Any, names: set[str]) -> list[str]:
    """Give these options vLLM's defaults, and return the flags of those that had other values."""
    defaults = type(arguments)(model=arguments.model)
    changed = [name for name in names if getattr(arguments, name) != getattr(defaults, name)]
    for name in changed:
        setattr(arguments, name, getattr(defaults, name))
    return as_flags(changed)


def _replace_object_store(arguments: Any) -> list[str]:
    if not uses_object_store(arguments):
        return []
    config = arguments.aux_output_config
    config.object_store = f"{PrivateObjectStore.__module__}.{PrivateObjectStore.__name__}"
    config.object_store_extra_config = {}
    return [OBJECT_STORE_FLAG]


def _stores_only_in_host_memory(arguments: Any) -> bool:
    """Also true if there is no connector."""
    if arguments.kv_offloading_size is not None and arguments.kv_offloading_backend != "native":
        return False
    if (config := arguments.kv_transfer_config) is None:
        return True
    return (
        config.kv_connector in _HOST_MEMORY_CONNECTORS
        and config.kv_connector_module_path is None
        and all(
            key in _HOST_MEMORY_KEYS or (key, value) in _HOST_MEMORY_CHOICES.items()
            for key, value in config.kv_connector_extra_config.items()
        )
    )
