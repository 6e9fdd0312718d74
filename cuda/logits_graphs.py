"""CUDA graphs that compute a step's logits and check them for NaN.

A small model's step waits for the host, where each launch shows. Replaying a graph takes the host
less time than computing the logits alone.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from kvscrub.adapters.logits import CheckedLogits, ComputeLogits
from kvscrub.cuda.launcher import Grid, compile_once, gpu_index, stream_finder
from kvscrub.cuda.logits_kernel import HALF_WORDS_PER_PROGRAM, set_graph_inputs

MOST_ROWS = 256
"""A step with more takes so long that a launch hardly shows."""
MOST_LOGITS_BYTES = 64 << 20
LEAST_FREE_BYTES = 1 << 30
"""With less, the engine may need the memory that the graphs would keep."""


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    logits: torch.Tensor
    input_grid: Grid
    half_words: int
    """The size of the hidden states, in units of two bytes."""
    no_flags: bytes


class CudaLogitsGraphs:
    """One graph for each number of rows, since padding could change how the logits are rounded.

    `check(logits, flags_pointer)` launches the check, which finds the address of its flags in that
    tensor. `slots` gives each step's flags, with their address.
    """

    def __init__(
        self,
        compute_logits: ComputeLogits,
        hidden_states: torch.Tensor,
        check: Callable[[torch.Tensor, torch.Tensor], None],
        slots: Iterator[tuple[memoryview, int]],
    ) -> None:
        index = gpu_index(hidden_states.device)
        self._set_inputs = compile_once(index, set_graph_inputs)
        self._current_stream = stream_finder(index)
        self._slots = slots
        self._hidden_states = hidden_states
        self._flags_pointer = hidden_states.new_zeros(1, dtype=torch.int64)
        self._inputs = hidden_states.data_ptr(), self._flags_pointer.data_ptr()

        def compute_and_check(rows: int) -> torch.Tensor:
            logits = compute_logits(hidden_states[:rows])
            check(logits, self._flags_pointer)
            return logits

        rows_that_fit = MOST_LOGITS_BYTES // compute_and_check(1).untyped_storage().nbytes()
        self.most_rows = min(len(hidden_states), MOST_ROWS, rows_that_fit)
        free_before = free_bytes()
        self._graphs = {
            _layout_of(hidden_states[:rows]): self._describe(graph, logits)
            for rows, graph, logits in _capture(compute_and_check, self.most_rows)
        }
        self.num_bytes = max(0, free_before - free_bytes())

    def replay(self, hidden_states: torch.Tensor) -> CheckedLogits | None:
        """Return None if no graph takes this tensor. The next call overwrites the logits."""
        if (found := self._graphs.get(_layout_of(hidden_states))) is None:
            return None
        graph, logits, grid, half_words, no_flags = found
        slot, slot_address = next(self._slots)
        flags = slot[: len(no_flags)]
        flags[:] = no_flags
        arguments = (hidden_states.data_ptr(), half_words, slot_address, *self._inputs)
        self._set_inputs(grid, self._current_stream(), arguments)
        graph.replay()
        return logits, flags

    def _describe(self, graph: torch.cuda.CUDAGraph, logits: torch.Tensor) -> _Graph:
        half_words = self._hidden_states[: len(logits)].nbytes // 2
        grid = (-(-half_words // HALF_WORDS_PER_PROGRAM), 1, 1)
        return _Graph(graph, logits, grid, half_words, no_flags=bytes(len(logits)))


def free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _layout_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _capture(
    compute: Callable[[int], torch.Tensor], most_rows: int
) -> Iterator[tuple[int, torch.cuda.CUDAGraph, torch.Tensor]]:
    """Give each number of rows with its graph and its output.

    The largest is captured first, so that the others' outputs fit in the memory of its own.
    """
    sizes = range(most_rows, 0, -1)
    for rows in sizes:
        # A size can need a kernel of its own, which cannot be compiled during a capture.
        compute(rows)
    # On a stream that it has not seen, cuBLAS takes its workspace from the graphs' pool, where no
    # one else can get it. Torch hands out streams in rotation, but vLLM's have normal priority.
    stream = torch.cuda.Stream(priority=-1)  # type: ignore[no-untyped-call]
    pool = torch.cuda.graph_pool_handle()
    for rows in sizes:
        graph = torch.cuda.CUDAGraph()
        # A KV connector's threads may be using the GPU.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            output = _without_ownership(compute(rows))
        yield rows, graph, output


def _without_ownership(tensor: torch.Tensor) -> torch.Tensor:
    """Return an alias that leaves the memory free for the next capture.

    It is valid for as long as any of the pool's graphs exists.
    """
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(
        borrowed, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
