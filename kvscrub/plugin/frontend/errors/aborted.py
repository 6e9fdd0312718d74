"""Aborts an `LLMEngine`'s requests, and gives their caller a last output for each.

An in-process engine core does not report its own aborts, and `abort_request` makes no output. So
the outputs are made here, and kept for the next `step` or `LLM.wait_for_completion`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import torch

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import entry_points
from kvscrub.plugin.compat.protocols import LLMEngine
from kvscrub.plugin.patching import Attachment, wrap_method
from kvscrub.plugin.workarounds.aborts import ABORT_ERROR


class _Output(Protocol):
    request_id: str
    finished: bool


class _LLM(Protocol):
    llm_engine: LLMEngine


_Run: TypeAlias = Callable[..., list[_Output]]

_UNREAD: Attachment[list[_Output]] = Attachment("unread_outputs")
_CALLS_WITH_OWN_PROMPTS = ("generate", "chat", "beam_search", "encode", "score")


def abort_with_outputs(engine: LLMEngine, request_ids: Sequence[str]) -> None:
    """It is safe to call this again after Ctrl-C has interrupted it."""
    states = engine.output_processor.request_states
    aborted = [states[request_id] for request_id in request_ids if request_id in states]
    if not aborted:
        return
    parents = {require(state, "parent_req") for state in aborted} - {None}
    outputs = [output for state in aborted if (output := _last_output(state))]
    # vLLM keeps a request with `n > 1` whose completions were aborted by their own ids.
    ended_parents = [parent.request_id for parent in parents if not parent.child_requests]
    keep_for_next_step(engine, outputs)
    engine.abort_request([*request_ids, *ended_parents], internal=True)


def keep_for_next_step(engine: LLMEngine, outputs: Sequence[_Output]) -> None:
    _patch_readers(type(engine))
    _UNREAD.set(engine, [*_take_unread(engine), *outputs])


def _last_output(state: object) -> _Output | None:
    """Return None for a completion whose request has others that are still to end."""
    from vllm.v1.engine import FinishReason

    make_output: Callable[..., _Output | None] = require(state, "make_request_output")
    if require(state, "detokenizer") is None:
        return make_output([], torch.empty(0, device="cpu"), FinishReason.ABORT, ABORT_ERROR)
    return make_output([], None, FinishReason.ABORT, None)


def _take_unread(engine: LLMEngine) -> list[_Output]:
    outputs = _UNREAD.get_or(engine, [])
    _UNREAD.set(engine, [])
    return outputs


@functools.cache
def _patch_readers(engine_class: type) -> None:
    """This waits for the first abort, so that it costs other programs nothing."""
    wrap_method(engine_class, "has_unfinished_requests", _has_unfinished_requests)
    wrap_method(engine_class, "step", _step)
    entry_points.patch_class(entry_points.LLM, _patch_llm)


def _patch_llm(llm_class: type) -> None:
    for name in _CALLS_WITH_OWN_PROMPTS:
        wrap_method(llm_class, name, _run_own_prompts)
    wrap_method(llm_class, "wait_for_completion", _wait_for_completion)


def _needs_step_for_unread(engine: LLMEngine) -> bool:
    """Data-parallel replicas step together, so their outputs wait for a step that is due anyway."""
    return bool(_UNREAD.get_or(engine, [])) and require(engine, "dp_group") is None


def _has_unfinished_requests(original: Callable[[LLMEngine], bool], engine: LLMEngine) -> bool:
    return original(engine) or _needs_step_for_unread(engine)


def _step(original: _Run, engine: LLMEngine) -> list[_Output]:
    # An idle engine core in another process would never answer.
    is_idle = _needs_step_for_unread(engine) and not engine.output_processor.request_states
    outputs = [] if is_idle else original(engine)
    return _take_unread(engine) + outputs


def _wait_for_completion(original: _Run, llm: _LLM, *args: object, **kw: object) -> list[_Output]:
    outputs = original(llm, *args, **kw)
    outputs += [output for output in _take_unread(llm.llm_engine) if output.finished]
    return sorted(outputs, key=lambda output: int(output.request_id))


def _run_own_prompts(original: _Run, llm: _LLM, *args: object, **kw: object) -> list[_Output]:
    """Such a call must return one output for each of its prompts, and none for earlier ones."""
    _take_unread(llm.llm_engine)
    return original(llm, *args, **kw)
