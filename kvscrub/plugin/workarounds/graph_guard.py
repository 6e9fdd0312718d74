"""Keeps a recurrent model's prefills off the full decode graphs.

V1, and V2 before 0.28, choose a graph by the batch's shape. A prompt of one token has the shape of
a decode step, and so has a chunk of 1 + k tokens under k speculative tokens. The recurrent layers'
metadata builder sees a prefill, and does not refresh the graph's state indices. The replay then
reads and writes the slots of an earlier batch, for every row.

This can go when 0.34, which has no V1 runner, is the oldest supported release.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib import import_module

from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import SchedulerOutput
from kvscrub.plugin.compat.runner import is_v2
from kvscrub.plugin.patching import replaced

_V1_GRAPH_CHOICE = "_determine_batch_execution_and_padding"

_MixedBatchPatches = Callable[[], list[AbstractContextManager[None]]]
"""Returns the patches under which a runner treats any batch as a mix of prefills and decodes."""


def is_needed(runner: ModelRunner) -> bool:
    """All pipeline stages get the same answer, as they must, since each knows every group."""
    return bool(
        not probes.PREFILL_AWARE_GRAPH_CHOICE.exists_on(runner)
        and require(runner, "compilation_config.cudagraph_mode").has_full_cudagraphs()
        and require(runner, "kv_cache_config.has_mamba_layers")
    )


class GraphGuard:
    """Makes the runner treat every batch that holds a prefill as a mixed batch.

    This acts before data-parallel ranks agree on a graph mode, so they all leave the full graph.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._make_patches = _v2_patches(runner) if is_v2(runner) else _v1_patches(runner)
        # V2's drafter chooses a graph of its own, which must have the same padding as the target's.
        self.covers_drafter = probes.V2_DRAFTER.read(runner) is not None
        self.step_has_prefill = False

    def begin_step(self, scheduler_output: SchedulerOutput) -> bool:
        """Return whether the step holds a prefill, and so needs `call_as_mixed_batch`."""
        self.step_has_prefill = _has_prefill(scheduler_output)
        return self.step_has_prefill

    def call_as_mixed_batch(
        self, method: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        with ExitStack() as patches:
            for patch in self._make_patches():
                patches.enter_context(patch)
            return method(*args, **kwargs)


def _has_prefill(step: SchedulerOutput) -> bool:
    """Whether a request has no state yet, or brings more than one token besides its drafts.

    This runs in every step, so it has no Python loop over the requests that are decoding.
    """
    new, running = step.scheduled_new_reqs, step.scheduled_cached_reqs
    rows = len(new) + len(running.req_ids)
    if not rows:
        # An idle data-parallel rank's dummy step must not take the other ranks off their graph.
        return False
    drafts = step.scheduled_spec_decode_tokens
    if step.total_num_scheduled_tokens - sum(map(len, drafts.values())) > rows:
        return True
    return 0 in running.num_computed_tokens or any(not row.num_computed_tokens for row in new)


def _v1_patches(runner: ModelRunner) -> _MixedBatchPatches:
    """Pass `force_uniform_decode=False` to the method that chooses V1's graph."""
    parameters = inspect.signature(require(runner, _V1_GRAPH_CHOICE)).parameters
    if "force_uniform_decode" not in parameters:
        raise MissingHookError(f"force_uniform_decode in {_V1_GRAPH_CHOICE}")

    def make_patches() -> list[AbstractContextManager[None]]:
        as_mixed = partial(require(runner, _V1_GRAPH_CHOICE), force_uniform_decode=False)
        return [replaced(runner, _V1_GRAPH_CHOICE, as_mixed)]

    return make_patches


def _v2_patches(runner: ModelRunner) -> _MixedBatchPatches:
    """Make `get_uniform_token_count` return None, in the runner's and the drafter's modules.

    Its result chooses V2's graph, and is also what a data-parallel rank reports to the others.
    """
    function = probes.UNIFORM_TOKEN_COUNT
    of_runner = import_module("vllm.v1.worker.gpu.model_runner")
    require(of_runner, function.name)
    of_drafter = map(inspect.getmodule, type(require(runner, "speculator")).__mro__)
    modules = set(filter(function.exists_on, (of_runner, *of_drafter)))
    return lambda: [replaced(module, function.name, lambda *shape: None) for module in modules]
