"""Keeps the finish reason of a request that has failed or was aborted, before vLLM 0.33.

- A stream skips a chunk with no tokens, even its last, unless tokens have come before it. Token
  generation always skips it, and without a stream it answers an error with HTTP 200.
- A chat that has begun a tool call ends with `tool_calls`, however it ended.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Protocol, TypeAlias

from kvscrub.plugin.frontend.errors.clients import (
    Completion,
    Outputs,
    check_outputs,
    checked,
    raise_error,
)
from kvscrub.plugin.patching import wrap_method

_Chunks: TypeAlias = AsyncGenerator[str, None]


class _ChatRequest(Protocol):
    tools: object


class _NoTokens(list[int]):
    """An empty list that counts as true, so that its chunk is sent."""

    def __bool__(self) -> bool:
        return True


def keep_finish_reasons(route_class: type) -> None:
    check_outputs(route_class, _keep_chunk)


def keep_finish_reasons_of_tokens(route_class: type) -> None:
    check_outputs(route_class, _raise_or_keep_chunk)


def keep_finish_reasons_in_chats(route_class: type) -> None:
    keep_finish_reasons(route_class)
    wrap_method(route_class, "chat_completion_full_generator", _answer)
    wrap_method(route_class, "chat_completion_stream_generator", _stream)


def _raise_or_keep_chunk(completion: Completion) -> None:
    if completion.finish_reason == "error":
        raise_error(completion)
    _keep_chunk(completion)


def _keep_chunk(completion: Completion) -> None:
    completion.token_ids = completion.token_ids or _NoTokens()


async def _answer(
    original: Callable[..., Awaitable[object]],
    route: object,
    request: _ChatRequest,
    result_generator: Outputs,
    *args: object,
    **kwargs: object,
) -> object:
    aborted: list[Completion] = []
    outputs = checked(result_generator, aborted.append)
    answer = await original(route, request, outputs, *args, **kwargs)
    # The answer can also be an error, which has no choices.
    for choice in vars(answer).get("choices", ()):
        if any(completion.index == choice.index for completion in aborted):
            choice.finish_reason = "abort"
    return answer


def _stream(
    original: Callable[..., _Chunks],
    route: object,
    request: _ChatRequest,
    result_generator: Outputs,
    *args: object,
    **kwargs: object,
) -> _Chunks:
    if not request.tools:
        return original(route, request, result_generator, *args, **kwargs)
    aborted: list[Completion] = []
    outputs = checked(result_generator, aborted.append)
    return _with_aborts(original(route, request, outputs, *args, **kwargs), aborted)


async def _with_aborts(chunks: _Chunks, aborted: list[Completion]) -> _Chunks:
    async with aclosing(chunks):
        async for chunk in chunks:
            # The model's own text cannot match, because its quotation marks are escaped.
            if any(f'"choices":[{{"index":{one.index},' in chunk for one in aborted):
                yield chunk.replace('"finish_reason":"tool_calls"', '"finish_reason":"abort"')
            else:
                yield chunk
