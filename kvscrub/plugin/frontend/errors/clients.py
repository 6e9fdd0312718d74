"""Gives a route an engine client that raises for a request that has failed or was aborted.

Many of vLLM's routes take any last output for a complete answer. All of them handle an exception.
"""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import NoReturn, Protocol, TypeAlias

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.entry_points import generation_error
from kvscrub.plugin.messages.checksums import CORRUPTION_ERROR
from kvscrub.plugin.messages.nan import NAN_ERROR
from kvscrub.plugin.patching import wrap_method
from kvscrub.plugin.workarounds.aborts import ABORT_ERROR

_CUT_SHORT = frozenset({"error", "abort"})


class Completion(Protocol):
    index: int
    token_ids: Sequence[int]
    logprobs: object
    finish_reason: str | None
    stop_reason: int | str | None


class RequestOutput(Protocol):
    outputs: Sequence[Completion]


class _Context(Protocol):
    engine_client: object


Outputs: TypeAlias = AsyncGenerator[RequestOutput, None]
Handler: TypeAlias = Callable[[Completion], None]
"""Is called with each completion that has failed or was aborted, before the route sees it."""


def raise_error(completion: Completion) -> NoReturn:
    if completion.finish_reason == "abort":
        raise generation_error()(ABORT_ERROR)
    if completion.stop_reason in (NAN_ERROR, CORRUPTION_ERROR):
        raise generation_error()(completion.stop_reason)
    raise generation_error()()


async def checked(outputs: Outputs, handler: Handler) -> Outputs:
    # Closing vLLM's generator aborts the request's other completions.
    async with aclosing(outputs):
        async for output in outputs:
            for completion in output.outputs:
                if completion.finish_reason in _CUT_SHORT:
                    handler(completion)
            yield output


class ClientProxy:
    """Stands in for an `AsyncLLM` in one route, so that its other callers see no change."""

    def __init__(self, client: object) -> None:
        self._client = client

    def __getattr__(self, name: str) -> object:
        return getattr(self._client, name)


class _CheckedClient(ClientProxy):
    def __init__(self, client: object, handler: Handler) -> None:
        super().__init__(client)
        self._handler = handler

    def generate(self, *args: object, **kwargs: object) -> Outputs:
        return checked(require(self._client, "generate")(*args, **kwargs), self._handler)


def use_checked_client(route: object, handler: Handler = raise_error) -> None:
    # The server that only renders prompts has routes with no engine.
    if (client := vars(route).get("engine_client")) is not None:
        vars(route)["engine_client"] = _CheckedClient(client, handler)


def check_outputs(route_class: type, handler: Handler = raise_error) -> None:
    def construct(
        original: Callable[..., None], route: object, *args: object, **kw: object
    ) -> None:
        original(route, *args, **kw)
        use_checked_client(route, handler)

    wrap_method(route_class, "__init__", construct)


def check_outputs_of_decisions(strategy_class: type) -> None:
    """vLLM ignores the end of a decision's first request, and would send the prompt again."""

    def construct(original: Callable[..., None], strategy: object, context: _Context) -> None:
        context.engine_client = _CheckedClient(context.engine_client, raise_error)
        original(strategy, context)

    wrap_method(strategy_class, "__init__", construct)


def check_outputs_and_raise_in_streams(route_class: type) -> None:
    """For a route whose stream is not OpenAI's chat, and which fails to parse that one's error."""

    def raise_again(route: object, error: Exception) -> NoReturn:
        raise error

    check_outputs(route_class)
    name = "_convert_generation_error_to_streaming_response"
    require(route_class, name)
    setattr(route_class, name, raise_again)
