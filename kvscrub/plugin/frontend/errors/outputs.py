"""Makes sure that a caller sees the error of a request ended by a NaN, corruption or an abort."""

from collections.abc import Callable
from types import ModuleType

import torch

from kvscrub.adapters.errors import KVScrubError
from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import entry_points
from kvscrub.plugin.compat.entry_points import patch_class
from kvscrub.plugin.frontend.errors import (
    beam_search,
    clients,
    finish_reasons,
    pooling,
    responses,
    stop_strings,
)
from kvscrub.plugin.messages.checksums import CORRUPTION_ERROR
from kvscrub.plugin.messages.nan import NAN_ERROR
from kvscrub.plugin.patching import when_imported, wrap_method
from kvscrub.plugin.workarounds.aborts import ABORT_ERROR


class EndedRequestError(KVScrubError, RuntimeError):
    """Stands for the output of a request that has no finish reason to show its failure."""

    code: str


class NanOutputError(EndedRequestError):
    code = "nan"


class CorruptCacheError(EndedRequestError):
    code = "corrupt"


class AbortedRequestError(EndedRequestError):
    code = "aborted"


_ERRORS: dict[object, type[EndedRequestError]] = {
    NAN_ERROR: NanOutputError,
    CORRUPTION_ERROR: CorruptCacheError,
    ABORT_ERROR: AbortedRequestError,
}
"""By a request's `stop_reason`."""


def show_errors_to_callers() -> None:
    when_imported("vllm.v1.engine.output_processor", _patch_output_processor)
    stop_strings.check_before_stop_strings()
    patch_class(entry_points.ENGINE_GENERATE_ERROR, _show_cause)
    patch_class(entry_points.RESPONSES, responses.report_failures)
    patch_class(entry_points.ANTHROPIC, clients.check_outputs_and_raise_in_streams)
    patch_class(entry_points.COHERE, clients.check_outputs_and_raise_in_streams)
    patch_class(entry_points.TRANSCRIPTION, clients.check_outputs)
    patch_class(entry_points.TRANSLATION, clients.check_outputs)
    patch_class(entry_points.REALTIME, clients.check_outputs)
    patch_class(entry_points.DECISIONS, clients.check_outputs_of_decisions)
    patch_class(entry_points.ONLINE_BEAM_SEARCH, beam_search.raise_in_server)
    patch_class(entry_points.OFFLINE_BEAM_SEARCH, beam_search.keep_sound_prompts)
    patch_class(entry_points.BEAM, beam_search.note_sent_beams)
    if entry_points.can_lose_finish_reasons():
        patch_class(entry_points.CHAT, finish_reasons.keep_finish_reasons_in_chats)
        patch_class(entry_points.COMPLETIONS, finish_reasons.keep_finish_reasons)
        patch_class(entry_points.TOKENS, finish_reasons.keep_finish_reasons_of_tokens)


def _patch_output_processor(module: ModuleType) -> None:
    make_output: Callable[..., object] = require(module, "RequestState.make_request_output")

    def make_output_or_error(
        state: object,
        new_token_ids: list[int],
        pooling_output: torch.Tensor | None,
        finish_reason: object,
        stop_reason: int | str | None,
        *args: object,
        **kwargs: object,
    ) -> object:
        output = make_output(
            state, new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
        )
        if stop_reason not in _ERRORS or output is None or new_token_ids:
            return output
        error = _ERRORS[stop_reason](stop_reason)
        return _with_error(state, output, error, is_pooling=pooling_output is not None)

    # Not `patching.wrap`, which would add two calls for every token.
    module.RequestState.make_request_output = make_output_or_error


def _with_error(
    state: object, output: object, error: EndedRequestError, is_pooling: bool
) -> object:
    """Return what to give a request's caller in place of its last output."""
    is_async = require(state, "queue") is not None
    # A pooling output has no finish reason, and before 0.33 none ends a session of streamed input.
    if is_async and (is_pooling or require(state, "streaming_input")):
        # An `AsyncLLM` raises an exception that it is given in place of an output.
        return error
    if is_pooling:
        pooling.put_error_in(output, error, error.code)
    return output


def _show_cause(error_class: type) -> None:
    """An `AsyncLLM` wraps the error in one with no message, which a server sends to its client."""

    def describe(original: Callable[[Exception], str], error: Exception) -> str:
        is_ours = isinstance(error.__cause__, EndedRequestError)
        return str(error.__cause__) if is_ours else original(error)

    wrap_method(error_class, "__str__", describe)
