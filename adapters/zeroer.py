"""The interface that every back end implements."""

import itertools
import threading
import weakref
from abc import ABC, abstractmethod
from typing import NoReturn

import numpy as np
import numpy.typing as npt
import torch

from kvscrub.adapters.block_ids import BlockIds, PackedIds, pack_block_ids
from kvscrub.adapters.checksums import BlockReader, Part
from kvscrub.adapters.errors import InvalidValueError
from kvscrub.adapters.layout import Layout, plan_layout
from kvscrub.adapters.moves import Placement
from kvscrub.adapters.stale_rows import StaleRows, check_rows, read_stale_ids, require_readable
from kvscrub.adapters.views import CacheView

# Compiled code can pass an operator a number, but no object.
_handles = itertools.count()
_zeroers_by_handle: "weakref.WeakValueDictionary[int, KVBlockZeroer]" = (
    weakref.WeakValueDictionary()
)
_rebuild_lock = threading.Lock()


class KVBlockZeroer(ABC):
    """Clears whole blocks in a fixed set of cache tensors. Get one from `create_zeroer`.

    A clear stores zero bits in exactly the bytes that the views give those blocks. Work is
    queued on the current stream of the caches' device, in or out of inference mode.

    If a tensor's memory moves, the next call runs the constructor again, for the new addresses,
    and takes over the new object's attributes.

    A vendor's subclass extends the constructor and implements the five abstract methods. Those are
    a supported interface: their underscores only keep them from the zeroer's callers.
    """

    reader_class = BlockReader
    """What takes the checksums. A back end with a quicker way to read blocks names its own."""

    _writes_through_views = False
    """Set by a back end that uses the caller's tensors in each call, and not only their memory."""

    def __init__(self, backend: str, layout: Layout) -> None:
        self._backend = backend
        self._num_blocks = layout.num_blocks
        self._bytes_per_block = layout.bytes_per_block
        self._layout: Layout | None = layout
        self._placement = Placement(layout)
        self._reader: BlockReader | None = None
        device_module = getattr(torch, layout.device.type, None)
        self._is_capturing = getattr(device_module, "is_current_stream_capturing", bool)
        self._handle = next(_handles)
        _zeroers_by_handle[self._handle] = self

    @property
    def backend(self) -> str:
        """The name of the back end."""
        return self._backend

    @property
    def num_blocks(self) -> int:
        """Valid ids run from 0 to this number minus one."""
        return self._num_blocks

    @property
    def bytes_per_block(self) -> int:
        """How many bytes clearing one block writes, over all views."""
        return self._bytes_per_block

    def zero_block_ids(self, block_ids: BlockIds) -> None:
        """Clear the given blocks. Ids may come in any order, and may repeat."""
        if self._layout is None or self._is_capturing():
            self._refuse("zero_block_ids")
        if ids := pack_block_ids(block_ids, self._num_blocks):
            self._follow_moves(self._writes_through_views)
            self._zero_blocks(ids)

    def clear_stale_states(
        self, has_initial_states: torch.Tensor | None, indices: torch.Tensor
    ) -> None:
        """Clear the blocks of the rows that have no state yet.

        Args:
            has_initial_states: `[rows]`, bool, on the caches' device, or None to do nothing.
            indices: Each row's block ids, as `[rows]` or `[rows, slots]`, int32 or int64, on the
                caches' device. An id that is negative or past the end is skipped.
        """
        layout = self._require_open()
        if has_initial_states is None:
            return
        rows = check_rows(has_initial_states, indices, layout.device if layout.views else None)
        if not layout.views:
            return
        if torch.compiler.is_compiling():
            tensors = [view.tensor for view in layout.views]
            torch.ops.kvscrub.clear_stale_states(*rows, tensors, self._handle)
        else:
            require_readable(rows, self._num_blocks)
            self._follow_moves(self._writes_through_views)
            self._zero_stale_blocks(rows)

    def clear_all(self) -> None:
        """Clear every block."""
        self._require_open()
        self._follow_moves(every_view=True)
        self._zero_all_blocks()

    def dirty_block_ids(self) -> list[int]:
        """The sorted ids of the blocks that hold a non-zero byte. Waits for the device."""
        block_ids: list[int] = np.flatnonzero(dirty_flags(self)).tolist()
        return block_ids

    def checksum_blocks(self, block_ids: BlockIds) -> torch.Tensor:
        """Return an int64 checksum for each id, in order, on the caches' device. Waits for it.

        Blocks with equal bytes have equal checksums, and that of a cleared block is 0. Changing
        any one 32-bit word, or exchanging two unequal ones, changes it.
        """
        if self._layout is None or self._is_capturing():
            self._refuse("checksum_blocks")
        ids, device = pack_block_ids(block_ids, self._num_blocks), self._layout.device
        if not ids or not self._bytes_per_block:
            return torch.zeros(len(ids), dtype=torch.int64, device="cpu").to(device)
        self._follow_moves(every_view=True)
        reader = self._reader or self.reader_class({0: [Part(self._layout)]}, device)
        # A reader that raises is not used again.
        self._reader = None
        checksums, _ = reader.start({0: ids})()
        self._reader = reader
        return torch.from_numpy(checksums).to(device)

    def warmup(self) -> None:
        """Compile everything that later clears need. Changes no byte."""
        self._require_open()
        self._follow_moves(every_view=True)
        self._compile()

    def close(self) -> None:
        """Release the tensors. After this, every method but `close` raises."""
        if self._layout is not None:
            self._release()
            self._layout = self._reader = None
            del self._placement

    def _require_open(self) -> Layout:
        if self._layout is None:
            raise InvalidValueError("this zeroer is closed")
        return self._layout

    def _follow_moves(self, every_view: bool) -> None:
        placement = self._placement
        if placement.views_changed() if every_view else placement.storages_changed():
            with _rebuild_lock:
                if self._placement is placement:
                    self._rebuild(placement.plan_again())

    def _rebuild(self, layout: Layout) -> None:
        """Take over the state of a new zeroer, so that a failure leaves this one as it was."""
        if self._is_capturing():
            raise InvalidValueError(
                "a cache has moved since its zeroer was made, and the zeroer cannot follow it "
                "under graph capture; call warmup before the capture"
            )
        fresh = type(self)(self._backend, layout)
        self._release()
        vars(self).update(vars(fresh), _handle=self._handle, _placement=self._placement)
        # Last, so that until now other threads see the move and wait for the lock.
        self._placement = fresh._placement

    def _refuse(self, method: str) -> NoReturn:
        self._require_open()
        raise InvalidValueError(
            f"{method} cannot run under graph capture, which would freeze its block ids"
        )

    def _zero_stale_blocks(self, rows: StaleRows) -> None:
        """A back end that can read the mask on the device overrides this."""
        if ids := read_stale_ids(rows, self._num_blocks):
            self._zero_blocks(ids)

    @abstractmethod
    def _zero_blocks(self, ids: PackedIds) -> None:
        """Clear these blocks. The ids are valid, and there is at least one."""

    @abstractmethod
    def _zero_all_blocks(self) -> None:
        """Clear every block, with nothing that a graph cannot capture."""

    @abstractmethod
    def _flag_dirty_blocks(self) -> torch.Tensor:
        """Return one flag per block, non-zero where the block holds a non-zero byte."""

    @abstractmethod
    def _compile(self) -> None:
        """Do now whatever would make a first call slow."""

    @abstractmethod
    def _release(self) -> None:
        """Drop the back end's own references to the caches, and its tables."""


def dirty_flags(zeroer: KVBlockZeroer) -> npt.NDArray[np.bool_]:
    """`dirty_block_ids` as one flag for each block, which takes no Python work per block."""
    if zeroer._layout is None or zeroer._is_capturing():
        zeroer._refuse("dirty_block_ids")
    zeroer._follow_moves(every_view=True)
    return zeroer._flag_dirty_blocks().cpu().numpy().astype(np.bool_, copy=False)


@torch.library.custom_op("kvscrub::clear_stale_states", mutates_args=["caches"])
def _clear_from_compiled_code(
    has_state: torch.Tensor, indices: torch.Tensor, caches: list[torch.Tensor], handle: int
) -> None:
    zeroer, rows = _zeroers_by_handle[handle], StaleRows(has_state, indices)
    require_readable(rows, zeroer.num_blocks)
    views = zeroer._require_open().views
    zeroer._follow_moves(zeroer._writes_through_views)
    if [cache.data_ptr() for cache in caches] != zeroer._placement.addresses:
        # A compiler may pass copies, which it then writes back over the originals.
        pairs = zip(caches, views, strict=True)
        copies = [CacheView(cache, view.block_dim, view.rows_per_block) for cache, view in pairs]
        zeroer = type(zeroer)(zeroer.backend, plan_layout(copies, zeroer.num_blocks))
    zeroer._zero_stale_blocks(rows)
