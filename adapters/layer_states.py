"""Clearing stale states from inside one layer's forward, where there is no zeroer to keep."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from kvscrub.adapters.bounds import require_dense
from kvscrub.adapters.errors import InvalidTypeError, InvalidValueError
from kvscrub.adapters.layout import plan_layout
from kvscrub.adapters.selection import backend_for, create_zeroer
from kvscrub.adapters.stale_rows import StaleRows, check_rows, read_stale_ids, require_readable

# Far above any model's count of recurrent layers. Past it, the plans are dropped and remade.
_MAX_PLANS = 4096


class _Plan(NamedTuple):
    """How to clear the states at certain addresses. It holds no tensor, so it keeps none alive."""

    backend: str
    clear_on_device: Callable[[StaleRows], None] | None


_plans: dict[Hashable, _Plan] = {}


def clear_stale_decode_states(
    has_initial_states: torch.Tensor | None,
    indices: torch.Tensor,
    *states: torch.Tensor | None,
    backend: str | None = None,
) -> None:
    """Store zero bits, in place, in the state slots of the rows that have no state yet.

    Args:
        has_initial_states: `[rows]`, bool, or None to do nothing.
        indices: Each row's slots, as `[rows]` or `[rows, slots]`, int32 or int64. An index that
            is negative or past the end is skipped.
        states: Tensors with one slot per index of axis 0. `None` and empty ones are skipped.
            They may be views of one buffer, except where `torch.compile` traces the call.
        backend: As for `create_zeroer`.

    Raises:
        KVScrubError: An argument is invalid, or the back end cannot serve the device.
    """
    if has_initial_states is None:
        return
    tensors = _with_slots(states)
    rows = check_rows(has_initial_states, indices, tensors[0].device if tensors else None)
    if not tensors:
        return
    if torch.compiler.is_compiling():
        torch.ops.kvscrub.clear_stale_decode_states(*rows, tensors, backend)
    else:
        _clear(rows, tensors, backend)


@torch.library.custom_op("kvscrub::clear_stale_decode_states", mutates_args=["states"])
def _clear_from_compiled_code(
    has_state: torch.Tensor, indices: torch.Tensor, states: list[torch.Tensor], backend: str | None
) -> None:
    _clear(StaleRows(has_state, indices), states, backend)


def _with_slots(states: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    for position, state in enumerate(states):
        if state is not None and not isinstance(state, torch.Tensor):
            raise InvalidTypeError(
                f"states[{position}] must be a tensor or None, not {type(state).__name__}"
            )
        if state is not None and state.numel():
            require_dense(f"states[{position}]", state)
            tensors.append(state)
            if not state.ndim or len(state) != len(tensors[0]):
                raise InvalidValueError(
                    f"states[{position}] has shape {tuple(state.shape)}, but every state needs "
                    "the same number of slots along axis 0"
                )
    return tensors


def _clear(rows: StaleRows, states: list[torch.Tensor], backend: str | None) -> None:
    require_readable(rows, len(states[0]))
    key = backend, *map(_placement, states)
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _make_plan(states, backend)
    if plan.clear_on_device is not None:
        plan.clear_on_device(rows)
    elif ids := read_stale_ids(rows, len(states[0])):
        create_zeroer(states, len(states[0]), plan.backend).zero_block_ids(ids.tolist())


def _placement(state: torch.Tensor) -> Hashable:
    """All that a plan depends on. A smaller storage can have the address of an earlier one."""
    room = state.untyped_storage().nbytes(), state.storage_offset()
    return state.device, state.data_ptr(), state.dtype, state.shape, state.stride(), room


def _make_plan(states: list[torch.Tensor], backend: str | None) -> _Plan:
    layout = plan_layout(states, len(states[0]), name="states")
    chosen = backend_for(layout.device, backend)
    return _Plan(chosen.name, chosen.plan_stale_clear(layout))
