"""Lets a forget or a reset end a client's request that sends the engine several requests in turn.

A beam search sends some for each token, and a response sends one after each call of a built-in
tool. In between, the engine knows nothing of them, and the next would cache the prompt again.
"""

import copy
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import aclosing
from typing import Any

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.entry_points import generation_error
from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.errors.clients import ClientProxy, Outputs
from kvscrub.plugin.messages.forget import NO_TENANT, Tenant, tenant_of
from kvscrub.plugin.workarounds.aborts import ABORT_ERROR


class Series(ClientProxy):
    """The engine client of one such request."""

    def __init__(self, client: object) -> None:
        super().__init__(client)
        self.tenant, self.is_aborted = NO_TENANT, False
        self._salt: object = None
        self._request_ids: set[str] = set()

    async def generate(
        self, prompt: Mapping[str, Any], sampling_params: object, request_id: str, **kwargs: object
    ) -> Outputs:
        self._raise_if_aborted()
        if salt := prompt.get("decoder_prompt", prompt).get("cache_salt"):
            self.tenant, self._salt = tenant_of(salt), salt
        elif self._salt:
            # Before 0.29, a response loses its salt after a call of a built-in tool.
            prompt = {**prompt, "cache_salt": self._salt}
        self._request_ids.add(request_id)
        outputs = require(self._client, "generate")(prompt, sampling_params, request_id, **kwargs)
        async with aclosing(outputs):
            async for output in outputs:
                self._raise_if_aborted()
                yield output

    def has_any_of(self, engine_request_ids: Collection[str]) -> bool:
        """The engine's id for a request is the caller's, usually with a suffix."""
        prefixes = tuple(self._request_ids)
        return any(request_id.startswith(prefixes) for request_id in engine_request_ids)

    def _raise_if_aborted(self) -> None:
        if self.is_aborted:
            raise generation_error()(ABORT_ERROR)


_RUNNING: set[Series] = set()


async def run_as_series(
    original: Callable[..., AsyncGenerator[object, None]],
    route: object,
    *args: object,
    **kwargs: object,
) -> AsyncGenerator[object, None]:
    """Wraps the route's method that sends the requests."""
    series, route = Series(require(route, "engine_client")), copy.copy(route)
    vars(route)["engine_client"] = series
    _RUNNING.add(series)
    try:
        async with aclosing(original(route, *args, **kwargs)) as results:
            async for result in results:
                yield result
    finally:
        _RUNNING.remove(series)


def unfinished_series(llm: AsyncLLM, tenant: Tenant | None = None) -> list[Series]:
    """Return those that this process runs on `llm`, for one tenant or for all."""
    return [
        series
        for series in list(_RUNNING)
        if series.vllm_config is llm.vllm_config
        and tenant in (None, series.tenant)
        and not series.is_aborted
    ]


def abort_series(all_series: Collection[Series]) -> None:
    """Each raises at its next request or output."""
    for series in all_series:
        series.is_aborted = True
