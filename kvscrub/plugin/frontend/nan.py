"""The front end's half of `KVSCRUB_ON_NAN`: making sure that a caller sees a request's error."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

import torch

from kvscrub.adapters.errors import KVScrubError
from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.messages.nan import NAN_ERROR
from kvscrub.plugin.patching import when_imported


class NanOutputError(KVScrubError, RuntimeError):
    pass


@functools.cache
def show_errors_to_callers() -> None:
    when_imported("vllm.v1.engine.output_processor", _patch_output_processor)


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
        if stop_reason != NAN_ERROR or output is None or new_token_ids:
            return output
        return _with_error(state, output, is_pooling=pooling_output is not None)

    # Not `patching.wrap`, which would add two calls for every token.
    module.RequestState.make_request_output = make_output_or_error


def _with_error(state: object, output: object, is_pooling: bool) -> object:
    """Return what to give a request's caller in place of its last output."""
    is_async = require(state, "queue") is not None
    # A pooling output has no finish reason, and before 0.33 none ends a session of streamed input.
    if is_async and (is_pooling or require(state, "streaming_input")):
        # An `AsyncLLM` raises an exception that it is given in place of an output.
        return NanOutputError(NAN_ERROR)
    if is_pooling:
        _put_error_in(output)
        return output
    for completion in require(output, "outputs"):
        if not completion.token_ids:
            completion.token_ids = _NoTokens()
    return output


class _NoTokens(list[int]):
    """An empty list that counts as true.

    Before 0.33, a server's stream skips a first chunk with no tokens, even one with an error.
    """

    def __bool__(self) -> bool:
        return True


def _put_error_in(pooling_request_output: object) -> None:
    from vllm import outputs

    members = vars(pooling_request_output)
    if probes.POOLING_ERROR.exists_on(pooling_request_output):
        members["error"] = require(outputs, "RequestError")(code="nan", message=NAN_ERROR)
    else:
        members["outputs"] = _MissingPoolingOutput()


class _MissingPoolingOutput:
    """Raises when it is read, because raising sooner would lose the other requests' outputs."""

    @property
    def data(self) -> NoReturn:
        raise NanOutputError(NAN_ERROR)
