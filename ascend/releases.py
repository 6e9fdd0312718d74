"""What differs between vllm-ascend 0.23 (the V1 runner) and 0.35 (V2), found by probing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from kvscrub.adapters.hooks import require
from kvscrub.adapters.ranges import Ranges
from kvscrub.ascend.triton_kernel import TritonKernel

_KERNEL_WORD_BYTES = 4


def zeroer_attribute(runner: Any) -> str:
    if hasattr(runner, "kv_block_zeroer"):
        return "kv_block_zeroer"
    require(runner, "_zero_block_ids")
    return "_kv_block_zeroer"


def layer_cache(runner: Any, layer_name: str) -> Any:
    """Some of 0.35's layers unpack what they are bound to, so prefer the runner's own record."""
    recorded = getattr(runner, "kv_caches_by_layer", None) or {}
    if layer_name in recorded:
        return recorded[layer_name]
    return require(runner.compilation_config.static_forward_context[layer_name], "kv_cache")


def kernel_block_size(entry: int | list[int]) -> int:
    """0.23 lists a group's candidates, and uses the first."""
    return entry if isinstance(entry, int) else entry[0]


def unserved_features(runner: Any) -> Iterator[str]:
    if getattr(runner, "sparse_kv_offload_manager", None) is not None:
        yield "sparse KV offload keeps part of the cache on the host"
    if getattr(getattr(runner, "kvpp", None), "scheduler", None) is not None:
        yield "KVPP moves layers' caches through buffers that a clear could race"
    if getattr(runner, "enable_hamming_sparse", False):
        yield "Hamming sparse attention keeps hashes of the keys outside the cache"


def clear_after_state_copies(runner: Any, zero_block_ids: Callable[[list[int]], None]) -> None:
    """0.23 copies recurrent state on a second stream, and waits for it only after the next clear.

    By then a finished request's blocks can be another's, so the same wait must come first.
    """
    copies_done = getattr(runner, "num_accepted_tokens_event", None)
    if copies_done is None:
        return

    def wait_and_clear(block_ids: list[int]) -> None:
        copies_done.synchronize()
        zero_block_ids(block_ids)

    require(runner, "_zero_block_ids")
    runner._zero_block_ids = wait_and_clear


def triton_kernels(stock_zeroer: Any) -> list[TritonKernel]:
    """What vllm-ascend's Triton zeroer launches, read from its own tables. Empty if unknown."""
    kernels = []
    for zeroer in getattr(stock_zeroer, "_zeroers", [stock_zeroer]):
        match getattr(zeroer, "_meta", ()):
            case None:
                continue
            case (torch.Tensor() as addresses, int(page), int(), int()):
                # 0.23 loops over the ids inside a grid of fixed size.
                words = steps = torch.full((len(addresses),), page, device="cpu")
                launch, programs_per_id = partial(_launch_with_new_staging, zeroer), 0
            case (torch.Tensor() as addresses, steps, words, int(chunks), int(), int(segments)):
                launch, programs_per_id = zeroer.zero_block_ids, segments * chunks
            case _:
                return []
        ranges = Ranges(
            addresses.cpu().numpy().astype(np.int64),
            words.cpu().numpy() * _KERNEL_WORD_BYTES,
            steps.cpu().numpy() * _KERNEL_WORD_BYTES,
        )
        kernels.append(TritonKernel(launch, ranges, programs_per_id))
    return kernels


def _launch_with_new_staging(zeroer: Any, block_ids: list[int]) -> None:
    """0.23 stages every call's ids in one buffer, even while the last copy from it is pending.

    With no capacity it takes a new one, which torch keeps until its copy has run.
    """
    zeroer._id_cap = 0
    zeroer.zero_block_ids(block_ids)
