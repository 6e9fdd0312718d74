"""The `ascend` back end: `zero_` on slices, which every Ascend chip has."""

import functools
import logging
from collections.abc import Iterable, Iterator
from itertools import product

import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.errors import InvalidValueError
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.views import ResolvedView
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.ascend import tiled
from kvscrub.ascend.plain import (
    compiles_each_shape,
    is_beyond_older_operators,
    plain_windows,
    require_newer_operators,
)
from kvscrub.ascend.reader import SliceReader, runs_in

# Under vLLM's logger, so that its handlers and levels apply.
warn_once = functools.cache(logging.getLogger("vllm.kvscrub").warning)

# An operator stages a strided tensor in a dense copy, and the scan copies to the host.
_MAX_STAGED_BYTES = 64 << 20


class DirectZeroer(KVBlockZeroer):
    """One write for each run of neighbouring ids, in each window and each tiled tensor."""

    reader_class = SliceReader

    def __init__(self, backend: str, layout: Layout) -> None:
        super().__init__(backend, layout)
        self._tiled = tiled.tiled_views(layout)
        for view in self._tiled:
            tiled.require_clearable(view)
        self._windows = list(plain_windows(layout))
        self._needs_newer_operators = any(map(is_beyond_older_operators, self._windows))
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
        if self._needs_newer_operators:
            require_newer_operators()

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


def merge_neighbours(ids: Iterable[int]) -> list[range]:
    return runs_in(sorted(set(ids)))


def _pieces(window: torch.Tensor, span: range) -> Iterator[slice]:
    blocks = max(1, _MAX_STAGED_BYTES * len(window) // window.nbytes)
    return (slice(first, min(first + blocks, span.stop)) for first in span[::blocks])
