"""Keeps a recurrent model's prefills off the full decode graphs.

V1, and V2 before 0.28, choose a graph by the batch's shape, which a prompt of one token, or of
1 + k under k speculative tokens, shares with a decode step. The recurrent layers' metadata
builder then sees a prefill and does not refresh the graph's state indices. So the replay reads
and writes the slots of an earlier batch, for every row. No zeroing can cure that.
"""

import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from kvscrub.integration.hooks import MissingHookError, require
from kvscrub.plugin.patching import replaced, wrap
from kvscrub.plugin.releases.runner import is_v2

_V1_CHOICE = "_determine_batch_execution_and_padding"
_V2_CHOICE = "get_uniform_token_count"

_ReplaceChoices = Callable[[], list[AbstractContextManager[None]]]


def is_needed(runner: Any) -> bool:
    """The same on all pipeline stages, which must pad alike: each knows every group's spec."""
    chooses_by_shape = not hasattr(runner, "gather_batch_req_state")
    return bool(
        chooses_by_shape
        and require(runner, "compilation_config.cudagraph_mode").has_full_cudagraphs()
        and require(runner, "kv_cache_config.has_mamba_layers")
    )


def install(worker: Any) -> None:
    """Have the runner take a batch with a prefill for a mixed one.

    That acts before data-parallel ranks agree on a graph mode, so they all leave the full graph.
    """
    runner = worker.model_runner
    guard = _Guard(_mixed_batch_in_v2(runner) if is_v2(runner) else _mixed_batch_in_v1(runner))
    wrap(runner, "execute_model", guard.begin_step)
    if runner.parallel_config.pipeline_parallel_size > 1:
        # A stage's worker asks for the same choice ahead of the runner, to size what it receives.
        wrap(worker, "execute_model", guard.begin_step)
    if getattr(runner, "speculator", None) is not None:
        # V2's drafter chooses for itself, and its graph expects the target's padding.
        wrap(runner, "sample_tokens", guard.continue_step)


class _Guard:
    def __init__(self, replace_choices: _ReplaceChoices) -> None:
        self._replace_choices = replace_choices
        self._padded_tails_are_prefills = not _builder_decodes_padded_tails()
        self._step_holds_prefill = False

    def begin_step(
        self, method: Callable[..., Any], scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._step_holds_prefill = _holds_prefill(scheduler_output, self._padded_tails_are_prefills)
        return self.continue_step(method, scheduler_output, *args, **kwargs)

    def continue_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._step_holds_prefill:
            return method(*args, **kwargs)
        with ExitStack() as until_return:
            for replacement in self._replace_choices():
                until_return.enter_context(replacement)
            return method(*args, **kwargs)


def _holds_prefill(step: Any, padded_tails_are_prefills: bool) -> bool:
    """Whether a row has no state yet, or brings more than one token besides its drafts.

    This runs in every step, so it has no Python loop over the rows that are decoding.
    """
    new, running = step.scheduled_new_reqs, step.scheduled_cached_reqs
    rows = len(new) + len(running.req_ids)
    if not rows:
        # An idle data-parallel rank's dummy step, which must not cost the others their graph.
        return False
    drafts = step.scheduled_spec_decode_tokens
    if step.total_num_scheduled_tokens - sum(map(len, drafts.values())) > rows:
        return True
    if 0 in running.num_computed_tokens or any(not row.num_computed_tokens for row in new):
        return True
    admitted = (*(row.req_id for row in new), *running.resumed_req_ids)
    return padded_tails_are_prefills and any(req_id in drafts for req_id in admitted)


def _builder_decodes_padded_tails() -> bool:
    """From 0.25 the scheduler pads a prompt's last token with drafts. Mamba knows it from 0.30."""
    mamba = import_module("vllm.v1.attention.backends.mamba_attn")
    classify = require(mamba, "BaseMambaAttentionMetadataBuilder._compute_common_metadata")
    return "num_decode_draft_tokens_cpu" in inspect.signature(classify).parameters


def _mixed_batch_in_v1(runner: Any) -> _ReplaceChoices:
    if "force_uniform_decode" not in inspect.signature(require(runner, _V1_CHOICE)).parameters:
        raise MissingHookError(f"force_uniform_decode in {_V1_CHOICE}")
    # Weakly, or the runner would hold itself, and so its cache, until a garbage collection.
    runner = weakref.proxy(runner)

    def replace_choices() -> list[AbstractContextManager[None]]:
        as_mixed = partial(getattr(runner, _V1_CHOICE), force_uniform_decode=False)
        return [replaced(runner, _V1_CHOICE, as_mixed)]

    return replace_choices


def _mixed_batch_in_v2(runner: Any) -> _ReplaceChoices:
    """The count that this function returns is also what a rank reports to the others."""
    of_runner = import_module("vllm.v1.worker.gpu.model_runner")
    require(of_runner, _V2_CHOICE)
    of_drafter = map(inspect.getmodule, type(runner.speculator).__mro__)
    modules = {module for module in (of_runner, *of_drafter) if hasattr(module, _V2_CHOICE)}
    return lambda: [replaced(module, _V2_CHOICE, lambda *shape: None) for module in modules]
