"""Decides at start-up which clears are safe with the engine's KV connector."""

from collections.abc import Iterator

from kvscrub.integration.connectors import Loads, Omits, Reset, Stores
from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat.connector_internals import (
    drops_stores_of_reused_blocks,
    uses_third_party_backend,
)
from kvscrub.plugin.compat.connector_probes import ENABLE_KV_CHECKSUM
from kvscrub.plugin.compat.connectors import dotted_name, members_of, transfers_of, with_members
from kvscrub.plugin.compat.engine import has_busy_loop
from kvscrub.plugin.compat.protocols import EngineCore, KVConnector
from kvscrub.plugin.messages.connector import ConnectorStatus
from kvscrub.plugin.settings import ORDERED_CONNECTORS, Settings


class ConnectorPlan:
    """Sorts the scheduler's connector, and a `MultiConnector`'s members, by what they need.

    With no connector, every list is empty.
    """

    def __init__(
        self, connector: KVConnector | None, config: VllmConfig, settings: Settings
    ) -> None:
        self.outermost = [] if connector is None else [connector]
        self._is_free_mode = settings.clears_freed_blocks
        device_type, vouched = config.device_config.device_type, settings.ordered_connectors
        self._known = [
            (member, transfers_of(member, device_type, vouched))
            for outermost in self.outermost
            for member in with_members(outermost)
        ]
        self.members = [member for member, _ in self._known]
        """A worker's connector has its members in the same order."""
        self.without_multi = [member for member, _ in self._known if members_of(member) is None]
        """The members that do the transfers."""
        self.like_offloading = self._with_stores(Stores.LIKE_OFFLOADING)
        self.like_lmcache = self._with_stores(Stores.LIKE_LMCACHE_MP)
        ordered = [Loads.ORDERED]
        if config.parallel_config.world_size == 1:
            ordered.append(Loads.ORDERED_WITH_ONE_RANK)
        self.with_unordered_loads = [one for one, its in self._known if its.loads not in ordered]
        """Members whose loads can write before a worker has cleared the blocks."""
        self.with_unflushed_stores = self._with_stores(Stores.NEVER_FLUSHED)
        """Members that can go on storing a block even after a step has reused it."""
        self.skips_some_clears = bool(self.with_unordered_loads or self.with_unflushed_stores)
        """Whether a request can receive a block that was not cleared."""
        untracked = Stores.FLUSHED_ON_REUSE, Stores.NEVER_FLUSHED, Stores.UNKNOWN
        self.with_untracked_stores = self._with_stores(*untracked)
        self.with_untracked_transfers = self.with_untracked_stores + self.with_unordered_loads
        """Members that may be using any free block, with no way for kvscrub to ask or flush."""
        self.with_own_cache = [member for member, its in self._known if its.keeps_cache]
        self.with_host_pools = [member for member, its in self._known if its.has_host_pool]
        self.has_lasting_store = any(i.keeps_cache and i.outlives_engine for _, i in self._known)
        self.with_own_keys = {one: its.own_key for one, its in self._known if its.own_key}
        """Members whose stores do not go by vLLM's block hashes."""
        self.without_salted_data = [
            one
            for one, its in self._known
            if its.own_key and Omits.SALT in its.own_key.omits and not its.outlives_engine
        ]
        """Members that are shown no request with a salt, and have nothing from an earlier run."""
        self.with_exact_loads = [one for one, its in self._known if its.returns_exact_bytes]
        """Members whose loads must equal what this engine computed."""
        self.with_comparable_loads = [
            one for one, its in self._known if its.keeps_cache and not its.changes_bytes
        ]
        """Those, and the members whose loads must at least not equal another prefix's block."""
        self.with_loads_over_hits = [
            one for one, its in self._known if its.loads_over_hits and one in self.without_multi
        ]
        """Members whose loads may also write to blocks that the request hit locally."""
        self.has_vllms_checksums = bool(ENABLE_KV_CHECKSUM.read(config.kv_transfer_config))
        """kvscrub leaves them off, because they fail every load from a peer that has none."""
        self.leases = [(member, its.lease) for member, its in self._known if its.lease]
        self.with_lossy_flush = {
            member: can_cancel
            for member in (self.like_offloading if self._is_free_mode else ())
            if (can_cancel := uses_third_party_backend(member))
            or drops_stores_of_reused_blocks(member)
        }
        """In free mode, the members whose flush drops a store that has not started. The value says
        whether it may also cancel one that has, as llm-d's back end does."""
        self.always_loads_state = any(its.always_loads_state for _, its in self._known)
        self.allows_reset = all(its.allows_reset for _, its in self._known)

    def reset_of(self, member: KVConnector) -> Reset:
        return next(its.reset for one, its in self._known if one is member)

    def reasons_to_disable(self) -> list[str]:
        return [
            f"the KV connector {type(member).__name__} {its.forbids_clearing}"
            for member, its in self._known
            if its.forbids_clearing
        ]

    def reasons_nans_cannot_be_handled(self) -> list[str]:
        return [
            f"the KV connector {type(member).__name__} {its.forbids_nan_handling}"
            for member, its in self._known
            if its.forbids_nan_handling
        ]

    def reasons_blocks_cannot_expire(self) -> list[str]:
        return [
            f"the KV connector {type(member).__name__} may be using any free block"
            for member in dict.fromkeys(self.with_untracked_transfers)
        ]

    def status(self, engine: EngineCore) -> ConnectorStatus | None:
        if not self.outermost:
            return None
        details = {"connector": _describe(self.outermost[0])}
        if self._is_free_mode and (waiting := list(self._what_waits_in_free_mode(engine))):
            details["free_mode"] = "; ".join(waiting)
        return ConnectorStatus(list(self._limits()), details)

    def _with_stores(self, *stores: Stores) -> list[KVConnector]:
        return [member for member, its in self._known if its.stores in stores]

    def _limits(self) -> Iterator[str]:
        for member, its in self._known:
            spared, advice = [], ""
            if member in self.with_unordered_loads:
                spared.append("load into")
            if its.missing_name:
                advice = f" (it counts as unknown, because this release has no {its.missing_name})"
            elif its.loads is Loads.UNKNOWN:
                advice = (
                    " (if its loads begin in start_load_kv, and its stores from a block have ended "
                    f"when a step reuses it, list that class in {ORDERED_CONNECTORS})"
                )
            if member in self.with_unflushed_stores:
                spared.append("still be storing when an unfinished request releases them")
            if spared:
                yield (
                    f"the blocks that the KV connector {dotted_name(type(member))} may "
                    f"{', or '.join(spared)} are not cleared{advice}"
                )

    def _what_waits_in_free_mode(self, engine: EngineCore) -> Iterator[str]:
        if self.with_untracked_transfers:
            yield (
                "freed blocks wait until they are reused, because an earlier clear could race the "
                f"transfers of {type(self.with_untracked_transfers[0]).__name__}"
            )
            return
        flushed_in_steps = self.like_offloading + self.like_lmcache
        if flushed_in_steps and not has_busy_loop(engine):
            yield (
                "the last requests' freed blocks can wait for the next step, because "
                f"{type(flushed_in_steps[0]).__name__} ends its stores only in a step"
            )
        if any(self.with_lossy_flush.values()):
            yield (
                "a freed block waits for its store to end, because a flush could cancel the store "
                "in a plugin's offloading back end"
            )
        if self.leases:
            yield (
                "blocks whose lease has run out wait until they are reused, because a late peer "
                "may still read them"
            )


def _describe(connector: KVConnector) -> str:
    """Return the class's name, with a `MultiConnector`'s members in brackets."""
    name, members = type(connector).__name__, members_of(connector)
    return f"{name}({', '.join(map(_describe, members))})" if members else name
