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
# A range or an expanded array of any length takes no memory until it is packed.
MAX_IDS_IN_A_CALL = 1 << 24


def pack_block_ids(block_ids: BlockIds, num_blocks: int) -> PackedIds:
    """Return the ids as 32-bit integers, or raise for the first invalid one."""
    if isinstance(block_ids, (list, tuple)):
        return _pack_sequence(block_ids, num_blocks)
    if isinstance(block_ids, range):
        return _pack_range(block_ids, num_blocks)
    if isinstance(block_ids, np.ndarray | torch.Tensor):
        return _pack_array(block_ids, num_blocks)
    raise InvalidTypeError(
        "block ids must be a list, tuple, range, NumPy array or CPU tensor, "
        f"not {type(block_ids).__name__}"
    )


def require_few_enough(name: str, count: int, num_blocks: int) -> None:
    """A call may always name every block once."""
    if count > MAX_IDS_IN_A_CALL and count > num_blocks:
        raise InvalidValueError(
            f"a call takes at most {max(MAX_IDS_IN_A_CALL, num_blocks):,} {name}, not {count:,}"
        )


def _pack_sequence(ids: Sequence[Any], num_blocks: int) -> PackedIds:
    if len(ids) >= _BULK_CHECK_FROM:
        require_few_enough("block ids", len(ids), num_blocks)
        if packed := _pack_in_bulk(ids, num_blocks):
            return packed
    for block_id in ids:
        if type(block_id) is not int or not 0 <= block_id < num_blocks:
            _check(block_id, num_blocks)
    return array("I", ids)


def _pack_range(ids: range, num_blocks: int) -> PackedIds:
    """Find the first invalid id by arithmetic. `len` overflows for a long enough range."""
    if ids:
        _check(ids.start, num_blocks)
        up_to_the_edge = range(ids.start, num_blocks if ids.step > 0 else -1, ids.step)
        if beyond := ids[len(up_to_the_edge) :]:
            _check(beyond.start, num_blocks)
    if len(ids) < _BULK_CHECK_FROM:
        return array("I", ids)
    return _pack_valid(np.arange(ids.start, ids[-1] + (1 if ids.step > 0 else -1), ids.step))


def _pack_array(ids: npt.NDArray[Any] | torch.Tensor, num_blocks: int) -> PackedIds:
    if isinstance(ids, torch.Tensor):
        if not ids.is_cpu:
            raise InvalidValueError(f"block ids must be on the CPU, not on {ids.device}")
        require_memory("the tensor of block ids", ids)
    if ids.ndim != 1:
        raise InvalidValueError(f"block ids must have one dimension, not shape {tuple(ids.shape)}")
    if len(ids) < _BULK_CHECK_FROM:
        return _pack_sequence(ids.tolist(), num_blocks)

    require_few_enough("block ids", len(ids), num_blocks)
    # This refuses every dtype but integers and objects.
    _check(ids[:1].tolist()[0], num_blocks)
    values = ids.numpy(force=True) if isinstance(ids, torch.Tensor) else ids
    if values.dtype.kind not in "iu" or isinstance(values, np.ma.MaskedArray):
        return _pack_sequence(values.tolist(), num_blocks)
    if int(values.min()) < 0 or int(values.max()) >= num_blocks:
        _check(values[((values < 0) | (values >= num_blocks)).argmax()], num_blocks)
    return _pack_valid(values)


def _pack_valid(values: IdArray) -> PackedIds:
    packed = array("I", [0]) * len(values)
    np.frombuffer(packed, dtype=np.uint32)[:] = values
    return packed


def _pack_in_bulk(ids: Sequence[Any], num_blocks: int) -> "PackedIds | None":
    """Check and pack with NumPy. Returns None if any id needs the slower check, one by one."""
    packed = array("I")
    try:
        # This takes a quarter less time than the constructor.
        packed.fromlist(ids if isinstance(ids, list) else list(ids))
    except (TypeError, OverflowError):
        return None
    values = np.frombuffer(packed, np.uint32)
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
