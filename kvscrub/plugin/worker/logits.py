"""Replaces NaN logits before they are sampled, and names their requests in the step's output."""

import weakref
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import compress, count
from typing import Protocol

import torch

from kvscrub.adapters.logits import LogitsGraphs, LogitsGuard
from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes, sampling
from kvscrub.plugin.compat.lm_head import find_plain_lm_head
from kvscrub.plugin.compat.protocols import ModelRunnerOutput
from kvscrub.plugin.compat.runner import is_v2
from kvscrub.plugin.log import logger
from kvscrub.plugin.worker.logits_self_test import find_wrong_replay


class _PendingOutput(Protocol):
    """vLLM's `AsyncModelRunnerOutput`."""

    def get_output(self) -> ModelRunnerOutput: ...


class LogitsCheck:
    """Checks each step's logits before a grammar or a sampler sees them.

    For a plain LM head, the back end captures the check in graphs, together with `compute_logits`.
    """

    def __init__(self, runner: ModelRunner, guard: LogitsGuard) -> None:
        from vllm.v1.outputs import ModelRunnerOutput as FinishedOutput

        require(runner, "execute_model_state")
        for owner, method in sampling.logits_methods(runner):
            require(owner, method)
        self._runner, self._members, self._guard = runner, vars(runner), guard
        self.verifier = sampling.verifier_of_sampled_drafts(runner)
        self.head = find_plain_lm_head(runner)
        self.graphs: LogitsGraphs | None = None
        self._graph_fault: str | None = None
        self._finished_output: type[ModelRunnerOutput] = FinishedOutput
        self._is_v2, self._has_pcp = is_v2(runner), probes.PCP_MANAGER.read(runner) is not None
        # The batch of vLLM's standalone CPU runner, which has no drafter, has no count of drafts.
        self._has_drafts = require(runner, "vllm_config.speculative_config") is not None
        self._awaits_logits, self._flags = False, memoryview(b"")
        self._offsets: sampling.RowOffsets = None

    @property
    def details(self) -> dict[str, str]:
        """For status."""
        if self._graph_fault:
            return {"nan_graphs": f"not in use, because {self._graph_fault}"}
        if self.graphs is None or self.head is None:
            return {}
        if not self.head.is_unchanged():
            return {"nan_graphs": "not in use, because the LM head or its processor has changed"}
        return {"nan_graphs": f"in use for up to {self.graphs.most_rows} rows"}

    def capture(self, reserved_bytes: int) -> int:
        """Capture and test the graphs once, if vLLM has graphs too. Return the bytes that it took.

        vLLM will need `reserved_bytes` of the memory that is free now.
        """
        config = require(self._runner, "compilation_config")
        is_wanted = not (self.graphs or self._graph_fault) and config.cudagraph_mode.name != "NONE"
        if not is_wanted or (head := self.head) is None or not head.is_unchanged():
            return 0
        try:
            with torch.inference_mode():
                hidden_states = head.new_hidden_states(config.max_cudagraph_capture_size)
                graphs = self._guard.capture(head.compute_logits, hidden_states, reserved_bytes)
                fault = graphs and find_wrong_replay(graphs, head.compute_logits, hidden_states)
        except Exception as error:
            graphs, fault = None, f"their capture raised {error!r}"
        if fault:
            # The graphs only save time, so they are no reason to stop an engine.
            self._graph_fault = fault
            logger.warning("kvscrub checks for NaN without its CUDA graphs, because %s.", fault)
            return 0
        self.graphs = graphs
        return graphs.num_bytes if graphs else 0

    def close(self) -> None:
        """Free the graphs. From now on, `compute_logits` only passes its call on."""
        self.head = self.graphs = None
        self._awaits_logits = False

    def begin_step(self) -> bool:
        """Call this before `sample_tokens`. Returns False if that has nothing to sample."""
        if (executed := self._members["execute_model_state"]) is None:
            return False
        self._offsets = None
        try:
            if self._is_v2:
                if (self._has_drafts and executed.input_batch.num_draft_tokens) or self._has_pcp:
                    self._offsets = sampling.v2_row_offsets(self._runner, executed.input_batch)
                self._awaits_logits = True
            else:
                if (drafts := executed.spec_decode_metadata) is not None:
                    self._offsets = sampling.v1_row_offsets(drafts.num_draft_tokens)
                self._flags = self._guard.replace_and_flag_nans(executed.logits)
        except AttributeError as error:
            # Not `require`, which would add calls to every step.
            raise MissingHookError(f"{type(error.obj).__name__}.{error.name}") from error
        return True

    def compute_logits(
        self, compute: Callable[..., torch.Tensor], *args: torch.Tensor, **kwargs: object
    ) -> torch.Tensor:
        """The first logits that V2 computes in a step are sampled. Later ones are a prompt's."""
        can_replay = self._awaits_logits and len(args) == 1 and not kwargs
        graphs, head = self.graphs if can_replay else None, self.head
        if graphs and head and head.is_unchanged() and (checked := graphs.replay(*args)):
            self._awaits_logits, (logits, self._flags) = False, checked
            return logits
        logits = compute(*args, **kwargs)
        if self._awaits_logits:
            self._awaits_logits, self._flags = False, self._guard.replace_and_flag_nans(logits)
        return logits

    def compute_draft_logits(
        self, compute: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """A CUDA graph may capture this call."""
        logits = compute(*args, **kwargs)
        # Medusa gives a list, and takes only its argmax.
        if isinstance(logits, torch.Tensor):
            self._guard.replace_nans(logits)
        return logits

    def report(self, output: object) -> None:
        """Name the flagged requests in the result of `sample_tokens`, now or when it is ready."""
        if self._awaits_logits:
            raise MissingHookError("call of compute_logits in GPUModelRunner.sample_tokens")
        if isinstance(output, self._finished_output):
            _name_flagged_requests(output, self._flags, self._offsets)
        else:
            # The flags were queued before the tokens, so the wait for those is enough. A reference
            # cycle would keep each step's tensors until the next garbage collection.
            pending: Callable[[], _PendingOutput] = weakref.ref(output)  # type: ignore[assignment]
            vars(output)["get_output"] = partial(_get_output, pending, self._flags, self._offsets)


def _get_output(
    get_pending: Callable[[], _PendingOutput], flags: memoryview, offsets: sampling.RowOffsets
) -> ModelRunnerOutput:
    pending = get_pending()
    output = type(pending).get_output(pending)
    if 1 in flags.tobytes():
        _name_flagged_requests(output, flags, offsets)
    return output


def _name_flagged_requests(
    output: ModelRunnerOutput, flags: memoryview, offsets: sampling.RowOffsets
) -> None:
    """Give each a count of 1 in `num_nans_in_logits`. vLLM's own count finds none any more."""
    indices = list(compress(count(), flags))
    if not indices:
        return
    if offsets is not None:
        first_rows = list(map(int, offsets))
        indices = [bisect_right(first_rows, row) - 1 for row in indices]
    # Rows after the last request's are padding.
    output.num_nans_in_logits = {output.req_ids[i]: 1 for i in indices if i < len(output.req_ids)}
