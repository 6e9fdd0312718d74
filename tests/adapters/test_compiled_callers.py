"""Clearing stale states from code that `torch.compile` traces whole."""

import pytest
import torch

import kvscrub

pytestmark = pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def fresh_compiler(target):
    torch.compiler.reset()


def check_two_steps(step, conv, state):
    """`step` clears, then adds one to all of `state`, and returns the sum of `conv`."""
    indices = torch.tensor([1, 3, -1], dtype=torch.int32, device=state.device)
    state[1] = torch.nan
    for mask, conv_left, states in [
        ([False, True, False], 3, [2, 1, 2, 2]),
        ([True, False, True], 2, [3, 2, 3, 1]),
    ]:
        total = step(torch.tensor(mask, device=state.device), indices)
        assert total == conv.sum() == conv_left * conv[0].numel()
        assert state.tolist() == [[value] * 8 for value in states]


def make_states(device):
    return torch.ones(4, 3, 8, dtype=torch.bfloat16, device=device), torch.ones(4, 8, device=device)


def test_a_layers_call(target, compiler):
    conv, state = make_states(target.device)

    @torch.compile(fullgraph=True, backend=compiler)
    def step(mask, indices):
        kvscrub.clear_stale_decode_states(mask, indices, conv, state, backend=target.backend)
        state.add_(1)
        return conv.sum()

    check_two_steps(step, conv, state)


def test_a_zeroers_call(target, compiler):
    conv, state = make_states(target.device)
    zeroer = target.zeroer([conv, state], 4)

    @torch.compile(fullgraph=True, backend=compiler)
    def step(mask, indices):
        zeroer.clear_stale_states(mask, indices)
        state.add_(1)
        return conv.sum()

    check_two_steps(step, conv, state)
