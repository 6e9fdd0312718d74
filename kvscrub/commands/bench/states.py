"""Clearing the recurrent state of a batch's new rows."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvscrub.adapters.layer_states import clear_stale_decode_states
from kvscrub.adapters.selection import create_zeroer
from kvscrub.commands.bench.comparison import (
    KVSCRUB,
    Bench,
    Comparison,
    WrongBytesError,
    counted,
    too_large,
)
from kvscrub.commands.bench.peers import check_peer
from kvscrub.commands.bench.timing import Call, CallFactory

Layers = list[tuple[torch.Tensor, torch.Tensor]]
Clear = Callable[[torch.Tensor, torch.Tensor], None]

_WORK = "clear_stale_states"
_PEER = "gather, multiply, scatter"


@dataclass(frozen=True)
class States:
    """A GDN model's convolution and recurrent states, and the batches that use them."""

    layers: int = 24
    slots: int = 300
    batch: int = 128
    heads: int = 32
    head_size: int = 128
    new_rows: tuple[int, ...] = (0, 1, 16)
    conv_dtype: torch.dtype = torch.bfloat16

    def allocate(self, device: torch.device) -> Layers:
        size = self.head_size
        conv_shape, state_shape = (3, 2 * self.heads * size), (self.heads, size, size)
        return [
            (
                torch.empty(self.slots, *conv_shape, dtype=self.conv_dtype, device=device),
                torch.empty(self.slots, *state_shape, dtype=torch.float32, device=device),
            )
            for _ in range(self.layers)
        ]

    @property
    def bytes_per_slot(self) -> int:
        layers = self.allocate(torch.device("meta"))
        return sum(conv[0].nbytes + state[0].nbytes for conv, state in layers)


STATES = States()


def time_states(bench: Bench, states: States = STATES) -> Iterator[Comparison]:
    # Half of the memory is left for what the gather copies.
    heads = states.heads * (bench.memory // 2) // (states.slots * states.bytes_per_slot)
    if not heads:
        yield too_large(_WORK, counted(states.layers, "layer"))
        return
    states = replace(states, heads=min(heads, states.heads))
    if not getattr(torch.get_device_module(bench.device), "is_bf16_supported", lambda: True)():
        states = replace(states, conv_dtype=torch.float16)
    layers = states.allocate(bench.device)
    with closing(create_zeroer(layers, states.slots, bench.backend)) as zeroer:
        clears: dict[str, Clear] = {
            KVSCRUB: zeroer.clear_stale_states,
            "kvscrub, a call a layer": partial(_layer_by_layer, layers, bench.backend),
        }
        peer = partial(_gather_multiply_scatter, layers)
        for new_rows in states.new_rows:
            case = (
                f"{counted(states.layers, 'layer')} of {counted(states.heads, 'head')}, "
                f"{counted(new_rows, 'new row')} of {states.batch}"
            )
            draw = partial(_draw_batch, states, new_rows, bench.device)
            implementations: dict[str, CallFactory] = {}
            for name, clear in clears.items():
                if not _clears_exactly(clear, layers, *draw()):
                    raise WrongBytesError(f"{name} cleared the wrong states: {case}")
                implementations[name] = partial(_with_batch, clear, draw)
            not_run = {}
            if fault := check_peer(partial(_clears_exactly, peer, layers, *draw())):
                not_run[_PEER] = fault
            else:
                implementations[_PEER] = partial(_with_batch, peer, draw)
            if not new_rows:
                implementations["empty launch"] = lambda: torch.empty(4, device=bench.device).zero_
            num_bytes = new_rows * zeroer.bytes_per_block
            yield bench.compare(_WORK, case, num_bytes, implementations, not_run, [KVSCRUB])


def _draw_batch(
    states: States, new_rows: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    has_state = torch.randperm(states.batch) >= new_rows
    return has_state.to(device), torch.randperm(states.slots)[: states.batch].to(device)


def _with_batch(clear: Clear, draw: Callable[[], tuple[torch.Tensor, torch.Tensor]]) -> Call:
    return partial(clear, *draw())


def _layer_by_layer(
    layers: Layers, backend: str, has_state: torch.Tensor, indices: torch.Tensor
) -> None:
    for pair in layers:
        clear_stale_decode_states(has_state, indices, *pair, backend=backend)


def _gather_multiply_scatter(
    layers: Layers, has_state: torch.Tensor, indices: torch.Tensor
) -> None:
    for pair in layers:
        for state in pair:
            state[indices] *= has_state.view(-1, *[1] * (state.ndim - 1))


def _clears_exactly(
    clear: Clear, layers: Layers, has_state: torch.Tensor, indices: torch.Tensor
) -> bool:
    tensors = [state.fill_(1) for pair in layers for state in pair]
    expected = torch.ones(len(tensors[0]))
    expected[indices.cpu()[~has_state.cpu()]] = 0
    clear(has_state, indices)
    return all(
        extreme.cpu().float().equal(expected)
        for state in tensors
        for extreme in (state.flatten(1).amin(1), state.flatten(1).amax(1))
    )
