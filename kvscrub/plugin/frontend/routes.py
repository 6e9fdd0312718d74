"""kvscrub's routes under `vllm serve`: the `vllm.endpoint_plugins` entry point."""

import os
import secrets
from argparse import Namespace
from collections.abc import Awaitable
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import APIKeyHeader
from starlette.datastructures import State

from kvscrub.adapters.errors import KVScrubError
from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.audit import audit_async
from kvscrub.plugin.frontend.forget import forget_async
from kvscrub.plugin.frontend.options import (
    MOST_BODY_MIB,
    AuditOptions,
    ForgetOptions,
    ResetOptions,
    read_body,
)
from kvscrub.plugin.frontend.polling import poller_of
from kvscrub.plugin.frontend.reset import reset_async
from kvscrub.plugin.frontend.status import status_async
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.messages.strict import StrictModeError
from kvscrub.plugin.registration import NOT_LOADED
from kvscrub.plugin.settings import (
    ADMIN_KEY,
    Mode,
    Settings,
    clean_admin_key,
    is_switched_off,
    read_admin_key,
)

T = TypeVar("T")

# vLLM asks for its API key only under a few prefixes, and /v1 is one in every release.
_PREFIX = "/v1/kvscrub"
_ADMIN_HEADER = "X-Kvscrub-Key"
_CLOSED = f"audit, reset and forget are closed, because {ADMIN_KEY} is not set for the API server"
_admin_header = APIKeyHeader(
    name=_ADMIN_HEADER,
    scheme_name="kvscrub_admin_key",
    description=f"The value of {ADMIN_KEY}.",
    auto_error=False,
)


class Routes:
    name = "kvscrub_routes"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        app.state.kvscrub_admin_key = read_admin_key()
        app.include_router(_router)
        app.include_router(_admin_router)

    async def init_state(
        self, engine_client: AsyncLLM | None, state: State, args: Namespace
    ) -> None:
        state.kvscrub_engine = engine_client
        if engine_client is None:
            return
        if not read_admin_key():
            logger.info("kvscrub: the routes for %s.", _CLOSED)
        _report_limits(await status_async(engine_client))
        await poller_of(engine_client).has_polled.wait()


def _report_limits(workers: list[WorkerStatus]) -> None:
    """The routes can be loaded where the plugin, which would have reported these, is not."""
    # An engine that has never answered also shows the mode `off`, but with a limit that says why.
    if any(worker["mode"] == Mode.OFF.value and not worker["limits"] for worker in workers):
        if Settings.from_environment().strict:
            raise StrictModeError([NOT_LOADED])
        logger.warning("kvscrub's routes are on, but it is NOT protecting: %s.", NOT_LOADED)
    elif limits := dict.fromkeys(limit for worker in workers for limit in worker["limits"]):
        logger.warning(
            "kvscrub's routes are on, but it does not fully protect this engine: %s.",
            "; ".join(limits),
        )


async def _require_admin_key(
    request: Request, header: Annotated[str | None, Depends(_admin_header)]
) -> None:
    key: bytes = request.app.state.kvscrub_admin_key
    if not key:
        raise HTTPException(403, _CLOSED)
    # Starlette decodes a header as Latin-1, so this gives back the bytes that were sent.
    sent = (header or "").encode("latin-1")
    if not secrets.compare_digest(clean_admin_key(os.fsdecode(sent)), key):
        raise HTTPException(403, f"this route needs the value of {ADMIN_KEY} in {_ADMIN_HEADER}")


_router = APIRouter(tags=["kvscrub"])
_admin_router = APIRouter(
    prefix=_PREFIX,
    tags=["kvscrub"],
    dependencies=[Depends(_require_admin_key)],
    responses={
        400: {"description": "An option is invalid, or a salt is in the URL."},
        401: {"description": "The API key is missing or wrong."},
        403: {"description": f"{ADMIN_KEY} is not set, or {_ADMIN_HEADER} is not its value."},
        409: {"description": "The engine refused the operation."},
        413: {"description": f"The body is larger than {MOST_BODY_MIB} MiB."},
    },
)


@_router.get("/kvscrub/health", responses={503: {"description": "Not every worker is protected."}})
async def get_health(request: Request) -> JSONResponse:
    """200 if the engines answer and every worker is protected, or else 503. It needs no key."""
    is_protected = poller_of(_engine(request)).is_protected
    return JSONResponse({"protected": is_protected}, 200 if is_protected else 503)


@_router.get("/kvscrub/ready", responses={503: {"description": "The server is not ready."}})
async def get_ready(request: Request) -> JSONResponse:
    """As the health route, but also 200 if KVSCRUB_MODE is off and the engines are alive."""
    engine = _engine(request)
    is_protected = poller_of(engine).is_protected
    is_ready = is_protected or (is_switched_off() and not engine.errored)
    return JSONResponse({"ready": is_ready, "protected": is_protected}, 200 if is_ready else 503)


@_router.get(f"{_PREFIX}/status")
async def get_status(request: Request) -> JSONResponse:
    """What kvscrub does in each worker."""
    return JSONResponse({"workers": await status_async(_engine(request))})


@_admin_router.get("/audit")
async def get_audit(request: Request) -> JSONResponse:
    """The free blocks that hold data, and the live ones that are corrupt or hold a NaN."""
    await read_body(request)  # It takes no options, but has the same limits as the other routes.
    return JSONResponse(await _conflict_if_refused(audit_async(_engine(request))))


@_admin_router.post("/audit", openapi_extra=AuditOptions.openapi())
async def post_audit(request: Request) -> JSONResponse:
    """The audit of the blocks of the `cache_salt` in the body."""
    options = await AuditOptions.read(request)
    audit = audit_async(_engine(request), cache_salt=options.cache_salt)
    return JSONResponse(await _conflict_if_refused(audit))


@_admin_router.post("/forget", openapi_extra=ForgetOptions.openapi())
async def post_forget(request: Request) -> JSONResponse:
    """Evict and zero the blocks of the `cache_salt` in the body. `abort=true` ends its requests."""
    options = await ForgetOptions.read(request)
    receipt = forget_async(
        _engine(request), options.cache_salt, abort=options.abort, reason=options.reason
    )
    return JSONResponse(await _conflict_if_refused(receipt))


@_admin_router.post("/reset", openapi_extra=ResetOptions.openapi())
async def post_reset(request: Request) -> JSONResponse:
    """Drop the prefix hashes and zero the cache. With `abort=true`, abort running requests."""
    options = await ResetOptions.read(request)
    report = await _conflict_if_refused(reset_async(_engine(request), abort=options.abort))
    return JSONResponse({"workers": await status_async(_engine(request)), **report})


def _engine(request: Request) -> AsyncLLM:
    engine: AsyncLLM | None = request.app.state.kvscrub_engine
    if engine is None:
        raise HTTPException(503, "this server has no engine")
    return engine


async def _conflict_if_refused(operation: Awaitable[T]) -> T:
    try:
        return await operation
    except KVScrubError as error:
        raise HTTPException(409, str(error)) from None
