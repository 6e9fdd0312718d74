"""Which tenants have used the entries of a cache that vLLM keeps by other keys."""

from collections.abc import Collection, Iterable

from kvscrub.plugin.messages.forget import Tenant

_MOST_OWNERS = 64


class Owners:
    """Its size follows that of the cache. An entry with very many owners counts as everybody's."""

    def __init__(self) -> None:
        self._tenants: dict[str, set[Tenant]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._tenants

    def add(self, tenant: Tenant, keys: Iterable[str], cached: Collection[str]) -> None:
        """`cached` has the keys that the cache holds now."""
        for key in keys:
            if len(tenants := self._tenants.setdefault(key, set())) < _MOST_OWNERS:
                tenants.add(tenant)
        if len(self._tenants) > 2 * len(cached):
            self._tenants = {key: one for key, one in self._tenants.items() if key in cached}

    def has(self, tenant: Tenant, key: str) -> bool:
        tenants = self._tenants.get(key, ())
        return tenant in tenants or len(tenants) == _MOST_OWNERS

    def keys_of(self, tenant: Tenant) -> list[str]:
        return [key for key in self._tenants if self.has(tenant, key)]

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._tenants.pop(key, None)
