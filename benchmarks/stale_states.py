"""Times clearing stale states beside gather, multiply and scatter, in one run on one NVIDIA GPU."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import torch
from timing import summarize, time_one_call

import kvscrub

LAYERS, SLOTS, ROWS, CALLS = 24, 300, 128, 30
Layers = list[tuple[torch.Tensor, torch.Tensor]]


def gather_multiply_scatter(layers: Layers, mask: torch.Tensor, indices: torch.Tensor) -> None:
    for states in layers:
        for state in states:
            state[indices] *= mask.view(-1, *[1] * (state.ndim - 1))


def layer_by_layer(layers: Layers, mask: torch.Tensor, indices: torch.Tensor) -> None:
    for states in layers:
        kvscrub.clear_stale_decode_states(mask, indices, *states)


def verify(call: Callable[[], None], layers: Layers, new_slots: torch.Tensor) -> None:
    states = [state.fill_(1) for pair in layers for state in pair]
    expected = torch.ones(SLOTS, device="cuda").index_fill_(0, new_slots, 0)
    call()
    for state in states:
        extremes = state.flatten(1).aminmax(dim=1)
        if not all(extreme.float().equal(expected) for extreme in extremes):
            sys.exit(f"{call} did not clear exactly the new rows")


def main() -> None:
    layers = [
        (
            torch.empty(SLOTS, 3, 8192, dtype=torch.bfloat16, device="cuda"),
            torch.empty(SLOTS, 32, 128, 128, device="cuda"),
        )
        for _ in range(LAYERS)
    ]
    rivals = [
        partial(gather_multiply_scatter, layers),
        kvscrub.create_zeroer(layers, SLOTS).clear_stale_states,
        partial(layer_by_layer, layers),
    ]
    print(f"{torch.cuda.get_device_name()}, torch {version('torch')}, triton {version('triton')}\n")
    print("| New rows | Gather, multiply, scatter | `clear_stale_states` | One call a layer |")
    print("|--:|--:|--:|--:|")
    for new_rows in (0, 1, 16):
        indices = torch.randperm(SLOTS, device="cuda")[:ROWS]
        mask = torch.randperm(ROWS, device="cuda") >= new_rows
        calls = [partial(rival, mask, indices) for rival in rivals]
        for call in calls:
            verify(call, layers, indices[~mask])
        rounds = [[time_one_call(call, call) for call in calls] for _ in range(CALLS)]
        cells = [summarize(list(samples))[2] for samples in zip(*rounds, strict=True)]
        print(f"| {new_rows} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
