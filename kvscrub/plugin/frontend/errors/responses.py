"""Ends a streamed or background request to the Responses API as failed.

vLLM has no event for that. It cuts a stream, and leaves a background request queued for ever.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Protocol, TypeAlias

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.entry_points import generation_error
from kvscrub.plugin.frontend.errors.clients import check_outputs_and_raise_in_streams
from kvscrub.plugin.frontend.errors.series import run_as_series
from kvscrub.plugin.patching import wrap_method

_FAILED, _CODE = "response.failed", "server_error"


class _Event(Protocol):
    type: str
    sequence_number: int


class _Response(Protocol):
    status: str

    def model_copy(self, *, update: dict[str, object]) -> "_Response": ...


class _Route(Protocol):
    response_store: dict[str, _Response]


class _Request(Protocol):
    request_id: str


_Events: TypeAlias = AsyncGenerator[_Event, None]


def report_failures(route_class: type) -> None:
    wrap_method(route_class, "responses_stream_generator", _stream)
    wrap_method(route_class, "responses_background_stream_generator", _replay)
    wrap_method(route_class, "_run_background_request", _run_in_background)
    check_outputs_and_raise_in_streams(route_class)
    wrap_method(route_class, "_generate_with_builtin_tools", run_as_series)


async def _stream(
    original: Callable[..., _Events], route: _Route, request: _Request, *args: object, **kw: object
) -> _Events:
    async with aclosing(original(route, request, *args, **kw)) as events:
        created = event = await anext(events)
        yield created
        try:
            async for event in events:
                yield event
        except generation_error() as error:
            _store_failure(route, request, error)
            for last in _last_events(created, event.sequence_number + 1, error):
                yield last


def _last_events(created: _Event, sequence_number: int, error: Exception) -> list[Any]:
    from openai import BaseModel

    details = {"code": _CODE, "message": str(error), "param": None}
    response = require(created, "response").model_dump(mode="json", by_alias=True)
    events = [
        # OpenAI's schema has the details at the top, but its client raises only for an `error`.
        {"type": "error", **details, "error": {"type": _CODE, **details}},
        {"type": _FAILED, "response": response | _failure(error)},
    ]
    return [
        BaseModel.model_validate(event | {"sequence_number": number})
        for number, event in enumerate(events, sequence_number)
    ]


async def _replay(original: Callable[..., _Events], *args: object, **kwargs: object) -> _Events:
    """vLLM would wait for more events after a failure."""
    async with aclosing(original(*args, **kwargs)) as events:
        async for event in events:
            yield event
            if event.type == _FAILED:
                return


async def _run_in_background(
    original: Callable[..., Awaitable[None]],
    route: _Route,
    request: _Request,
    *args: object,
    **kwargs: object,
) -> None:
    try:
        await original(route, request, *args, **kwargs)
    except generation_error() as error:
        _store_failure(route, request, error)


def _store_failure(route: _Route, request: _Request, error: Exception) -> None:
    """Only a background request is in the store before it ends."""
    stored = route.response_store.get(request.request_id)
    if stored is not None and stored.status != "cancelled":
        route.response_store[request.request_id] = stored.model_copy(update=_failure(error))


def _failure(error: Exception) -> dict[str, object]:
    return {"status": "failed", "error": {"code": _CODE, "message": str(error)}}
