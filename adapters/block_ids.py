"""The caller's block ids, checked and packed. This runs in every scheduler step."""

import operator
from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from kvscrub.adapters.bounds import require_memory
from kvscrub.adapters.errors import InvalidTypeError, InvalidValueError, describe

IdArray: TypeAlias = npt.NDArray[np.integer[Any]]
BlockIds: TypeAlias = Sequence[int] | IdArray | torch.Tensor
PackedIds: TypeAlias = "array[int]"

# Below this length a Python loop costs less than the fixed price of NumPy's calls.
_BULK_CHECK_FROM = 40


def pack_block_ids(block_ids: BlockIds, num_blocks: int) -> PackedIds:
    """Return the ids as 32-bit integers, or raise for the first invalid one."""
    ids = block_ids if isinstance(block_ids, list) else _as_sequence(block_ids)
    if len(ids) >= _BULK_CHECK_FROM and (packed := _pack_in_bulk(ids, num_blocks)):
        return packed
    for block_id in ids:
        if type(block_id) is not int or not 0 <= block_id < num_blocks:
            _check(block_id, num_blocks)
    return array("I", ids)


def _as_sequence(block_ids: object) -> Sequence[Any]:
    if isinstance(block_ids, list | tuple | range):
        return block_ids
    if not isinstance(block_ids, np.ndarray | torch.Tensor):
        raise InvalidTypeError(
            "block ids must be a list, tuple, range, NumPy array or CPU tensor, "
            f"not {type(block_ids).__name__}"
        )
    if isinstance(block_ids, torch.Tensor):
        if not block_ids.is_cpu:
            raise InvalidValueError(f"block ids must be on the CPU, not on {block_ids.device}")
        require_memory("the tensor of block ids", block_ids)
    if block_ids.ndim != 1:
        raise InvalidValueError(
            f"block ids must have one dimension, not shape {tuple(block_ids.shape)}"
        )
    ids: list[Any] = block_ids.tolist()
    return ids


def _pack_in_bulk(ids: Sequence[Any], num_blocks: int) -> "PackedIds | None":
    """Check and pack with NumPy. Returns None if any id needs the slower check, one by one."""
    try:
        packed = array("I", ids)
    except (TypeError, OverflowError):
        return None
    values = np.frombuffer(packed, dtype=np.uint32)
    # argmax and argmin skip NumPy's general reduction, which costs more than the search.
    if packed[values.argmax()] >= num_blocks:
        return None
    # Packing turned any False or True into 0 or 1.
    suspects = (values <= 1).nonzero()[0] if packed[values.argmin()] <= 1 else ()
    if any(type(ids[at]) is not int for at in suspects):
        return None
    return packed


def _check(block_id: Any, num_blocks: int) -> None:
    try:
        value = operator.index(block_id)
    except TypeError:
        value = None
    is_flag = isinstance(block_id, bool | np.bool_) or getattr(block_id, "dtype", 0) is torch.bool
    if value is None or is_flag:
        raise InvalidTypeError(f"block ids must be integers, not {describe(block_id)}")
    if not 0 <= value < num_blocks:
        raise InvalidValueError(f"block id {describe(value)} is outside 0 to {num_blocks - 1}")
