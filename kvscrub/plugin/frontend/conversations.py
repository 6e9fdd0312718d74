"""Knows whose each conversation in the Responses API's store is, so that it can be dropped.

vLLM keeps the store only with `VLLM_ENABLE_RESPONSES_API_STORE=1`. Each API server has its own.
"""

from collections.abc import Awaitable, Callable, Container
from typing import Any
from weakref import WeakKeyDictionary

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.messages.forget import Tenant, tenant_of
from kvscrub.plugin.patching import wrap_method

_TABLES = ("response_store", "msg_store", "event_store")


class _Table(dict[str, Any]):
    """Ignores a response that ends after it was dropped, as an aborted one does."""

    def __init__(self, entries: dict[str, Any], allowed: Container[str]) -> None:
        super().__init__(entries)
        self._allowed = allowed

    def __setitem__(self, response_id: str, value: object) -> None:
        if response_id in self._allowed:
            super().__setitem__(response_id, value)


class _Store:
    def __init__(self, route: object) -> None:
        self.tenants: dict[str, frozenset[Tenant]] = {}
        """By response. One that continues another repeats it, and so has its tenants too."""
        self.tables = {name: _Table(require(route, name), self.tenants) for name in _TABLES}
        vars(route).update(self.tables)

    def drop(self, response_id: str) -> None:
        self.tenants.pop(response_id, None)
        for table in self.tables.values():
            table.pop(response_id, None)


_STORES: WeakKeyDictionary[object, _Store] = WeakKeyDictionary()
"""By the object that serves the route."""


def track_conversations(route_class: type) -> None:
    wrap_method(route_class, "create_responses", _create)


async def _create(
    original: Callable[..., Awaitable[object]],
    route: object,
    request: object,
    *args: object,
    **kwargs: object,
) -> object:
    if not (require(route, "enable_store") and require(request, "store")):
        return await original(route, request, *args, **kwargs)
    if route not in _STORES:
        _STORES[route] = _Store(route)
    store, response_id = _STORES[route], require(request, "request_id")
    tenants = {tenant_of(salt)} if (salt := require(request, "cache_salt")) else set()
    # A client can choose the id, so that too can have been used before.
    for earlier in (require(request, "previous_response_id"), response_id):
        tenants.update(store.tenants.get(earlier, ()))
    store.tenants[response_id] = frozenset(tenants)
    try:
        return await original(route, request, *args, **kwargs)
    finally:
        # A request that was refused has stored nothing.
        if not any(response_id in table for table in store.tables.values()):
            store.tenants.pop(response_id, None)


def drop_conversations(llm: AsyncLLM, tenant: Tenant) -> None:
    for route, store in list(_STORES.items()):
        if require(route, "engine_client.vllm_config") is not llm.vllm_config:
            continue
        for response_id, tenants in list(store.tenants.items()):
            if tenant in tenants:
                store.drop(response_id)
