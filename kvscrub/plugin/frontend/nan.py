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
from kvscrub.plugin.patching import when_imported, wrap


class NanOutputError(KVScrubError, RuntimeError):
    pass


@functools.cache
def show_errors_to_callers() -> None:
    when_imported("vllm.v1.engine.output_processor", _patch_output_processor)


def _patch_output_processor(module: ModuleType) -> None:
    wrap(require(module, "RequestState"), "make_request_output", _make_output_or_error)


def _make_output_or_error(
    make_output: Callable[..., object],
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
    if pooling_output is not None:
        return _as_pooling_error(output, is_async=require(state, "queue") is not None)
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


def _as_pooling_error(output: object, is_async: bool) -> object:
    """A pooling output has no finish reason. An `AsyncLLM` raises what it is given in its place."""
    from vllm import outputs

    if probes.POOLING_ERROR.exists_on(output) and not is_async:
        error = require(outputs, "RequestError")(code="nan", message=NAN_ERROR)
        setattr(output, probes.POOLING_ERROR.name, error)
    elif not is_async:
        vars(output)["outputs"] = _MissingPoolingOutput()
    else:
        return NanOutputError(NAN_ERROR)
    return output


class _MissingPoolingOutput:
    """Raises when it is read, because raising sooner would lose the other requests' outputs."""

    @property
    def data(self) -> NoReturn:
        raise NanOutputError(NAN_ERROR)
