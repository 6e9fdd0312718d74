"""Keeps the harness's engines off the network."""

import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path


def local_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Extend `environment` so that an engine binds to loopback and reports no usage."""
    return {
        **environment,
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HCCL_SOCKET_IFNAME": "lo",
        "HCCL_IF_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def rendezvous_through_files(scratch: Path) -> None:
    """Make the engines that this process starts use a file for torch's rendezvous, as 0.35 does.

    Older releases use torch's TCP store, which listens on every interface whatever its address.
    """

    def file_address(host: str, port: int) -> str:
        return f"file://{tempfile.mkdtemp(dir=scratch)}/store"

    for executor in ("uniproc_executor", "multiproc_executor"):
        module = import_module(f"vllm.v1.executor.{executor}")
        vars(module)["get_distributed_init_method"] = file_address
