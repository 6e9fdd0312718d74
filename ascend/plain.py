"""Windows on the tensors that have a plain format, and the operators that can reach them."""

from collections import defaultdict
from collections.abc import Iterator

import torch
import torch_npu

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.adapters.layout import Layout, Region
from kvscrub.adapters.windows import plan_windows
from kvscrub.ascend import tiled


def compiles_each_shape() -> bool:
    """Whether `jit_compile` is on. That is a 310P's default, which vllm-ascend's worker changes."""
    return not torch_npu.npu.is_jit_compile_false()


def is_beyond_older_operators(window: torch.Tensor) -> bool:
    """They reach a strided tensor through its whole storage, which they would take for smaller."""
    is_understated = tiled.described_bytes(window) < _reachable_bytes(window)
    return is_understated and not window.is_contiguous()


def require_newer_operators() -> None:
    """Check on each call, because a program can turn `jit_compile` on at any time."""
    if compiles_each_shape():
        raise InvalidValueError(
            "with jit_compile on, torch_npu cannot address blocks that have gaps in words "
            "that are narrower than their storage's dtype; call "
            "torch.npu.set_compile_mode(jit_compile=False) first"
        )


def plain_windows(layout: Layout) -> Iterator[torch.Tensor]:
    tensors: dict[int, list[torch.Tensor]] = defaultdict(list)
    for view in layout.views:
        tensors[view.tensor.untyped_storage().data_ptr()].append(view.tensor)
    for region in layout.regions:
        member = max(tensors[region.storage.data_ptr()], key=_reachable_bytes).detach()
        if not tiled.is_tiled(member):
            yield from _windows_through(member, region, layout.num_blocks)


def _windows_through(
    member: torch.Tensor, region: Region, num_blocks: int
) -> Iterator[torch.Tensor]:
    """Made with `view` and `as_strided`, as vllm-ascend makes its own state tensors."""
    elements = _reachable_bytes(member) // member.itemsize
    as_bytes = member.as_strided((elements,), (1,), 0).view(torch.uint8)
    # The vector units have no 64-bit integers.
    for window in plan_windows(region, num_blocks, widest_word=4):
        words = as_bytes[: len(as_bytes) - len(as_bytes) % window.dtype.itemsize].view(window.dtype)
        yield words.as_strided(window.shape, window.strides, window.offset)


def _reachable_bytes(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize * tensor.itemsize
