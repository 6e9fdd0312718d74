"""The `ascend` back end: `zero_` on slices, which every Ascend chip has."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

import torch
import torch_npu

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.errors import InvalidValueError
from kvscrub.adapters.layout import Layout, Region
from kvscrub.adapters.views import ResolvedView
from kvscrub.adapters.windows import plan_windows
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.ascend import tiled

# Under vLLM's logger, so that its handlers and levels apply.
warn_once = functools.cache(logging.getLogger("vllm.kvscrub").warning)

# An operator stages a strided tensor in a dense copy, and the scan copies to the host.
_MAX_STAGED_BYTES = 64 << 20


class DirectZeroer(KVBlockZeroer):
    """One write for each run of neighbouring ids, in each window and each tiled tensor."""

    def __init__(self, backend: str, layout: Layout) -> None:
        super().__init__(backend, layout)
        self._tiled = _distinct(view for view in layout.views if tiled.is_tiled(view.tensor))
        for view in self._tiled:
            tiled.require_clearable(view)
        self._windows = list(_plain_windows(layout))
        self._needs_newer_operators = any(map(_is_beyond_older_operators, self._windows))
        self._writes_through_views = bool(self._tiled)

    @property
    def slow_write_reason(self) -> str | None:
        """Why clearing a block converts whole tensors, or None if it does not."""
        return f"the {self.backend} back end has no other write" if self._tiled else None

    def _zero_blocks(self, ids: PackedIds) -> None:
        self._zero_spans(merge_neighbours(ids))

    @torch.inference_mode()
    def _zero_all_blocks(self) -> None:
        if self._tiled and self._is_capturing():
            raise InvalidValueError(
                "clear_all cannot run under graph capture, which takes no write to a tiled tensor "
                f"such as {self._tiled[0].name}"
            )
        self._require_usable_operators()
        everything = range(self.num_blocks)
        in_part = []
        for view in self._tiled:
            has_no_spare_rows = tiled.blocks_of(view, everything) is view.tensor
            if has_no_spare_rows and tiled.covers_storage(view.tensor):
                view.tensor.zero_()
            else:
                in_part.append(view)
        self._zero_tiled(in_part, [everything])
        self._zero_plain([everything])

    @torch.inference_mode()
    def _flag_dirty_blocks(self) -> torch.Tensor:
        """Scan on the host, because a 310P's reductions take few dtypes."""
        self._require_usable_operators()
        everything = range(self.num_blocks)
        dirty = torch.zeros(self.num_blocks, dtype=torch.bool, device="cpu")
        for window in self._windows:
            for piece in _pieces(window, everything):
                dirty[piece] |= window[piece].cpu().flatten(1).any(1).bool()
        for view in self._tiled:
            # In one piece, since reading any slice converts the whole tensor.
            rows = tiled.blocks_of(view, everything).cpu().movedim(view.block_dim, 0)
            as_bytes = rows.contiguous().view(-1).view(torch.uint8)
            dirty |= as_bytes.view(self.num_blocks, -1).any(1).bool()
        return dirty

    def _compile(self) -> None:
        """Tensor writes need no compilation."""

    def _release(self) -> None:
        self._tiled.clear()
        self._windows.clear()

    def _require_usable_operators(self) -> None:
        """Check on each call, because a program can turn `jit_compile` on at any time."""
        if self._needs_newer_operators and compiles_each_shape():
            raise InvalidValueError(
                "with jit_compile on, torch_npu cannot address blocks that have gaps in words "
                "that are narrower than their storage's dtype; call "
                "torch.npu.set_compile_mode(jit_compile=False) first"
            )

    def _zero_spans(self, spans: list[range]) -> None:
        self._require_usable_operators()
        self._zero_tiled(self._tiled, spans)
        self._zero_plain(spans)

    def _zero_plain(self, spans: list[range]) -> None:
        self._zero_windows(self._windows, spans)

    @torch.inference_mode()
    def _zero_tiled(self, views: list[ResolvedView], spans: list[range]) -> None:
        if not views:
            return
        warn_once(
            "kvscrub clears tiled (FRACTAL_NZ) blocks with slice writes, because %s. That is very "
            "slow: each write converts its whole cache tensor three times.",
            self.slow_write_reason,
        )
        for view, span in product(views, self._limit_shapes(spans)):
            tiled.blocks_of(view, span).zero_()

    @torch.inference_mode()
    def _zero_windows(self, windows: list[torch.Tensor], spans: list[range]) -> None:
        for window, span in product(windows, self._limit_shapes(spans)):
            whole = [slice(span.start, span.stop)]
            for piece in whole if window.is_contiguous() else _pieces(window, span):
                window[piece].zero_()

    def _limit_shapes(self, spans: list[range]) -> list[range]:
        """If each new length would be compiled for, cover the spans with powers of two.

        Two that overlap cover any span. The whole cache has only one length, and stays whole.
        """
        if not compiles_each_shape() or spans == [range(self.num_blocks)]:
            return spans
        covers = []
        for span in spans:
            length = 1 << (len(span).bit_length() - 1)
            covers += [span] if length == len(span) else [span[:length], span[-length:]]
        return covers


def compiles_each_shape() -> bool:
    """Whether `jit_compile` is on. That is a 310P's default, which vllm-ascend's worker changes."""
    return not torch_npu.npu.is_jit_compile_false()


def merge_neighbours(ids: Iterable[int]) -> list[range]:
    spans: list[range] = []
    for block_id in sorted(set(ids)):
        first = spans.pop().start if spans and spans[-1].stop == block_id else block_id
        spans.append(range(first, block_id + 1))
    return spans


def _pieces(window: torch.Tensor, span: range) -> Iterator[slice]:
    blocks = max(1, _MAX_STAGED_BYTES * len(window) // window.nbytes)
    return (slice(first, min(first + blocks, span.stop)) for first in span[::blocks])


def _is_beyond_older_operators(window: torch.Tensor) -> bool:
    """They reach a strided tensor through its whole storage, which they would take for smaller."""
    is_understated = tiled.described_bytes(window) < _reachable_bytes(window)
    return is_understated and not window.is_contiguous()


def _distinct(views: Iterable[ResolvedView]) -> list[ResolvedView]:
    def identity(view: ResolvedView) -> object:
        tensor = view.tensor
        placement = (tensor.data_ptr(), tensor.shape, tensor.stride())
        return placement, view.block_dim, view.rows_per_block

    return list({identity(view): view for view in views}.values())


def _plain_windows(layout: Layout) -> Iterator[torch.Tensor]:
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
