"""The interface that every back end implements."""

from abc import ABC, abstractmethod

import torch

from kvscrub.adapters.block_ids import BlockIds, PackedIds, pack_block_ids
from kvscrub.adapters.errors import InvalidValueError
from kvscrub.adapters.layout import Layout


class KVBlockZeroer(ABC):
    """Clears whole blocks in a fixed set of cache tensors. Get one from `create_zeroer`.

    A clear stores zero bits in exactly the bytes that the views give those blocks. Work is
    queued on the current stream of the caches' device, in or out of inference mode.
    """

    def __init__(self, backend: str, layout: Layout) -> None:
        self._backend = backend
        self._num_blocks = layout.num_blocks
        self._bytes_per_block = layout.bytes_per_block
        # Holding the layout keeps the tensors alive, and so their addresses valid.
        self._layout: Layout | None = layout
        device_module = getattr(torch, layout.device.type, None)
        self._is_capturing = getattr(device_module, "is_current_stream_capturing", None)

    @property
    def backend(self) -> str:
        """The name of the back end."""
        return self._backend

    @property
    def num_blocks(self) -> int:
        """Ids run from 0 up to this number, which is not one of them."""
        return self._num_blocks

    @property
    def bytes_per_block(self) -> int:
        """How many bytes clearing one block writes, over all views."""
        return self._bytes_per_block

    def zero_block_ids(self, block_ids: BlockIds) -> None:
        """Clear the given blocks. Ids may come in any order, and may repeat."""
        self._require_open()
        self._require_no_capture("zero_block_ids")
        if ids := pack_block_ids(block_ids, self._num_blocks):
            self._zero_blocks(ids)

    def clear_all(self) -> None:
        """Clear every block."""
        self._require_open()
        self._zero_all_blocks()

    def dirty_block_ids(self) -> list[int]:
        """The sorted ids of the blocks that hold a non-zero byte. Waits for the device."""
        self._require_open()
        self._require_no_capture("dirty_block_ids")
        return self._flag_dirty_blocks().nonzero().flatten().tolist()

    def warmup(self) -> None:
        """Compile everything that later calls need. Changes no byte."""
        self._require_open()
        self._compile()

    def close(self) -> None:
        """Let go of the tensors. After this, every method but `close` raises."""
        if self._layout is not None:
            self._release()
            self._layout = None

    def _require_open(self) -> None:
        if self._layout is None:
            raise InvalidValueError("this zeroer is closed")

    def _require_no_capture(self, method: str) -> None:
        if self._is_capturing is not None and self._is_capturing():
            raise InvalidValueError(
                f"{method} cannot run under graph capture, which would freeze its block ids"
            )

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
