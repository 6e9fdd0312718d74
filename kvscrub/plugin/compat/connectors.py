"""Tells what a given KV connector is, from its class, its members and its row in the table."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kvscrub.integration import connectors as kinds
from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.integration.connectors import ConnectorTable, Loads, Reset, Stores, Transfers
from kvscrub.integration.selection import integration_for
from kvscrub.plugin.compat import connector_internals, connector_probes
from kvscrub.plugin.compat.connector_files import has_only_exact_tiers, has_only_own_memory
from kvscrub.plugin.compat.connector_internals import overrides
from kvscrub.plugin.compat.connector_pools import (
    folder_of,
    has_offloading_pool,
    is_tiered,
    secondary_tiers,
)
from kvscrub.plugin.compat.connector_table import KNOWN_CONNECTORS, ROWS_THAT_ALWAYS_ALLOW_CLEARING
from kvscrub.plugin.compat.protocols import KVConnector

MULTI_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector.MultiConnector"

# A subclass that overrides only these still transfers as its base does. Even `__init__` can
# replace the object that starts the transfers.
_METHODS_THAT_TRANSFER_NOTHING = frozenset(
    [
        "build_kv_connector_stats",
        "build_prom_metrics",
        "get_kv_connector_kv_cache_events",
        "get_kv_connector_stats",
        "reset_cache",
        "shutdown",
        "take_events",
    ]
)


def members_of(connector: KVConnector) -> Sequence[KVConnector] | None:
    """Return a `MultiConnector`'s own members, or None for another connector."""
    members = connector_probes.MEMBER_CONNECTORS.read(connector)
    return connector_probes.PUBLIC_MEMBER_CONNECTORS.read(connector) if members is None else members


def with_members(connector: KVConnector) -> Iterator[KVConnector]:
    """Yield the connector, then every member of a `MultiConnector`, at any depth."""
    yield connector
    for member in members_of(connector) or ():
        yield from with_members(member)


def metadata_by_member(connector: KVConnector, metadata: object) -> dict[KVConnector, object]:
    """Split a step's metadata among a `MultiConnector`'s members, at any depth."""
    by_member = {connector: metadata}
    if members := members_of(connector):
        for member, its in zip(members, require(metadata, "metadata"), strict=True):
            by_member |= metadata_by_member(member, its)
    return by_member


def dotted_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def transfers_of(connector: KVConnector, device_type: str, vouched: Collection[str]) -> Transfers:
    """Return what can be relied on about the order of this connector's loads and stores.

    `vouched` has the dotted names from `KVSCRUB_ORDERED_CONNECTORS`. A listed class has ordered
    loads, and stores that are flushed on reuse, unless the table knows better.
    """
    if reason := _reason_never_to_write(connector):
        return Transfers(forbids_clearing=reason, allows_reset=False)
    transfers = _look_up(connector, {**KNOWN_CONNECTORS, **integration_for(device_type).connectors})
    own_class = type(connector)
    can_be_vouched_for = transfers.loads is not Loads.UNORDERED and not transfers.missing_name
    if can_be_vouched_for and any(
        _transfers_like(own_class, cls) for cls in own_class.__mro__ if _is_named(cls, vouched)
    ):
        loads = Loads.ORDERED if transfers.loads is Loads.UNKNOWN else transfers.loads
        stores = Stores.FLUSHED_ON_REUSE if transfers.stores is Stores.UNKNOWN else transfers.stores
        return replace(transfers, loads=loads, stores=stores)
    if transfers.stores is Stores.UNKNOWN and not overrides(connector, "handle_preemptions"):
        return replace(transfers, stores=Stores.NEVER_FLUSHED)
    return transfers


def _reason_never_to_write(connector: KVConnector) -> str | None:
    """Say why the connector may be using any block at any time, whatever its row says."""
    classes = type(connector).__mro__
    if MULTI_CONNECTOR in map(dotted_name, classes) and members_of(connector) is None:
        return (
            f"has no {connector_probes.MEMBER_CONNECTORS.name} in this release, so kvscrub cannot "
            "tell which connectors it holds"
        )
    for cls in classes:
        # Only a patched runner calls such a method, and it can do so before the step's clear.
        if cls.__name__ != "KVConnectorBase_V1" and (
            method := next((name for name in vars(cls) if name.startswith("start_load_kv_")), None)
        ):
            return f"starts loads in {method}, which is outside vLLM's connector interface"
    return None


def _look_up(connector: KVConnector, table: ConnectorTable) -> Transfers:
    """Return the row of the connector's class, or of its nearest base that has one.

    A subclass that changes how its base transfers is unknown, and so is a connector that lacks a
    private name that its row needs.
    """
    base = next((cls for cls in type(connector).__mro__ if dotted_name(cls) in table), None)
    if base is None:
        return kinds.UNKNOWN
    row = table[dotted_name(base)]
    try:
        of_base = row(connector) if callable(row) else row
    except MissingHookError as error:
        reason = f"has no {error.hook} in this release, so kvscrub cannot tell how it uses blocks"
        if row in ROWS_THAT_ALWAYS_ALLOW_CLEARING:
            return Transfers(forbids_nan_handling=reason, missing_name=error.hook)
        return Transfers(forbids_clearing=reason, allows_reset=False)
    if of_base.forbids_clearing:
        return of_base
    if not _transfers_like(type(connector), base):
        return _as_unknown(of_base)
    try:
        connector_internals.require_internals(connector, base, of_base)
    except MissingHookError as error:
        return replace(_as_unknown(of_base), missing_name=error.hook)
    if of_base.stores is Stores.LIKE_OFFLOADING:
        of_base = _with_tiers(of_base, connector)
    if require(type(connector), "reset_cache") is not require(base, "reset_cache"):
        return replace(of_base, reset=Reset.KEEPS)
    return of_base


def _with_tiers(row: Transfers, offloading: KVConnector) -> Transfers:
    """An `OffloadingConnector` confirms every reset, but empties only its pool in host memory."""
    row = replace(row, returns_exact_bytes=has_only_exact_tiers(offloading))
    row = replace(row, outlives_engine=not has_only_own_memory(offloading))
    with suppress(MissingHookError):
        if has_offloading_pool(offloading):
            if not is_tiered(offloading):
                return row
            has_only_files = all(map(folder_of, secondary_tiers(offloading)))
            return replace(row, reset=Reset.LEAVES_FILES if has_only_files else Reset.KEEPS)
    return replace(row, reset=Reset.KEEPS, has_host_pool=False)


def _as_unknown(row: Transfers) -> Transfers:
    """Treat the connector as unknown, but keep its row's restrictions."""
    has_early_loads = row.loads in (Loads.UNORDERED, Loads.ORDERED_WITH_ONE_RANK)
    # LMCache's own flush misses early releases, and kvscrub cannot ask an unknown class for more.
    is_unflushed = row.stores in (Stores.NEVER_FLUSHED, Stores.LIKE_LMCACHE_MP)
    return Transfers(
        Loads.UNORDERED if has_early_loads else Loads.UNKNOWN,
        Stores.NEVER_FLUSHED if is_unflushed else Stores.UNKNOWN,
        own_key=row.own_key,
        changes_bytes=row.changes_bytes,
        forbids_nan_handling=row.forbids_nan_handling,
    )


def _transfers_like(subclass: type, base: type) -> bool:
    """Whether the subclass overrides nothing of its base that could affect a transfer."""
    added = [cls for cls in subclass.__mro__ if cls not in base.__mro__]
    members = {name for cls in added for name in vars(cls) if _is_behaviour(name)}
    return members & set(dir(base)) <= _METHODS_THAT_TRANSFER_NOTHING


def _is_behaviour(name: str) -> bool:
    """False for the entries that Python itself puts in every class, such as `__module__`."""
    if name.startswith("__"):
        return name in ("__new__", "__init__", "__getattribute__", "__setattr__")
    return name != "_abc_impl"


def _is_named(cls: type, dotted_names: Collection[str]) -> bool:
    """A class also goes by its name in any loaded module that imports it."""
    for module, _, name in (dotted.rpartition(".") for dotted in dotted_names):
        if module in sys.modules and vars(sys.modules[module]).get(name) is cls:
            return True
    return dotted_name(cls) in dotted_names
