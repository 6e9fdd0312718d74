"""The pools in host memory of `OffloadingConnector` and `SimpleCPUOffloadConnector`.

A pool is an array of slots, each with the copy of a block or of a chunk of blocks. The scheduler's
connector has the index, and each worker has its own share of the bytes. vLLM has no call that
deletes a copy, so these classes use its private names. A constructor raises `MissingHookError` if
one is missing, and the pool then counts as out of reach.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, cast

import torch

from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.protocols import BlockPool, KVConnector

_CPU_MANAGER = "vllm.v1.kv_offload.cpu.manager.CPUOffloadingManager"
_TIERING_MANAGER = "vllm.v1.kv_offload.tiering.manager.TieringOffloadingManager"
_FILE_TIER = "vllm.v1.kv_offload.tiering.fs.manager.FileSystemTierManager"


class HostPool(Protocol):
    """Call `take`, `give_back` and `being_written` inside `locked`."""

    num_slots: int

    def locked(self) -> AbstractContextManager[None]:
        """Keep out vLLM's other threads. It is not re-entrant, so use it only between steps."""

    def slots_with(self, keys: Iterable[bytes]) -> list[int]:
        """Return the slots that have these keys. A key is a block hash with its cache group."""

    def being_written(self, slots: Iterable[int]) -> list[int]:
        """Return those of the slots that a store has yet to fill."""

    def take(self, slots: Iterable[int]) -> list[int]:
        """Drop the entries of the slots that no transfer uses, and return those slots.

        No store receives them until `give_back`.
        """

    def give_back(self, slots: Collection[int]) -> None: ...


class OffloadingPool:
    """vLLM's `CPUOffloadingManager`, alone or as the first of several tiers."""

    def __init__(self, connector: KVConnector) -> None:
        self._scheduler = require(connector, "connector_scheduler")
        manager = require(self._scheduler, "manager")
        self.manager = require(manager, "primary_tier") if is_tiered(connector) else manager
        # From 0.30, the pool's blocks are called chunks.
        unit = "chunk" if connector_probes.NUM_CHUNKS.exists_on(self.manager) else "block"
        self._slot_id, self._num_allocated = f"{unit}_id", f"_num_allocated_{unit}s"
        self.num_slots: int = require(self.manager, f"_num_{unit}s")
        self._entry_of: Callable[[bytes], Any] = require(self.manager, "_policy.get")
        self._keys = [b""] * self.num_slots
        """The last key of each slot. vLLM keeps no way back from a slot."""
        self.allocating_methods = [connector_probes.PREPARE_ANY_STORE.name]
        """Those of `manager` that give slots to a store, or to a copy from another tier."""
        if not connector_probes.PREPARE_ANY_STORE.exists_on(self.manager):
            self.allocating_methods = ["prepare_store", *["prepare_write"] * is_tiered(connector)]
        self.freeing_method = f"_free_{unit}"
        methods = *self.allocating_methods, self.freeing_method
        for name in (self._num_allocated, "_free_list", "events", *methods):
            require(self.manager, name)

    def locked(self) -> AbstractContextManager[None]:
        return (connector_probes.LOCK_MANAGER.read(self._scheduler) or nullcontext)()

    def note_allocated(self, answer: object) -> tuple[list[bytes], list[int]]:
        """Take the answer of one of the `allocating_methods`, and return its keys and slots."""
        keys: list[bytes] = require(answer, "keys_to_store")
        slots: list[int] = require(answer, "store_spec.block_ids").tolist()
        for key, slot in zip(keys, slots, strict=True):
            self._keys[slot] = key
        return keys, slots

    def unwritten_slot(self, arguments: Sequence[Any]) -> int | None:
        """Take the arguments of `freeing_method`, and return the slot if its write has failed."""
        entry = arguments[-1]
        return getattr(entry, self._slot_id) if entry.ref_cnt < 0 else None

    def slots_with(self, keys: Iterable[bytes]) -> list[int]:
        entries = map(self._entry_of, keys)
        return [getattr(entry, self._slot_id) for entry in entries if entry is not None]

    def is_in_transfer(self, key: bytes) -> bool:
        return (entry := self._entry_of(key)) is not None and entry.ref_cnt != 0

    def being_written(self, slots: Iterable[int]) -> list[int]:
        return [i for i in slots if (entry := self._entry_in(i)) is not None and entry.ref_cnt < 0]

    def take(self, slots: Iterable[int]) -> list[int]:
        manager, dropped, unlisted = self.manager, {}, set()
        for slot in slots:
            if (entry := self._entry_in(slot)) is None:
                unlisted.add(slot)
            elif not entry.ref_cnt:
                dropped[slot] = entry
        if not (dropped or unlisted):
            return []
        self._drop_entries({self._keys[slot]: entry for slot, entry in dropped.items()})
        # After its own reset, vLLM hands out the slots in order again, and lists none as free.
        free: list[int] = manager._free_list
        if (end := max(unlisted, default=-1) + 1) > (
            start := getattr(manager, self._num_allocated)
        ):
            free += range(start, end)
            setattr(manager, self._num_allocated, end)
        # A slot that has no entry and is not free may still be written by a store that has failed.
        taken = dropped.keys() | unlisted.intersection(free)
        free[:] = [slot for slot in free if slot not in taken]
        return sorted(taken)

    def give_back(self, slots: Collection[int]) -> None:
        self.manager._free_list.extend(slots)

    def _entry_in(self, slot: int) -> Any:  # noqa: ANN401
        entry = self._entry_of(self._keys[slot])
        return entry if entry is not None and getattr(entry, self._slot_id) == slot else None

    def _drop_entries(self, entries: dict[bytes, object]) -> None:
        """Do what vLLM does when it evicts them, with the event that a router reads."""
        from vllm.v1.kv_offload.base import OffloadingEvent

        manager = self.manager
        remove_chunk = connector_probes.REMOVE_CHUNK.read(manager)
        for key, entry in entries.items():
            if remove_chunk:
                remove_chunk(key, entry)
            else:
                manager._policy.remove(key)
        for count in (connector_probes.NUM_EVICTABLE_BLOCKS, connector_probes.NUM_EVICTABLE_CHUNKS):
            if (before := count.read(manager)) is not None:
                setattr(manager, count.name, before - len(entries))
        if entries and manager.events is not None:
            manager.events.append(OffloadingEvent(list(entries), manager.medium, removed=True))


class SimplePool:
    """`SimpleCPUOffloadConnector` keeps its copies in a second `BlockPool`."""

    def __init__(self, connector: KVConnector) -> None:
        self.manager = require(connector, connector_probes.SIMPLE_OFFLOAD_SCHEDULER.name)
        self._pool: BlockPool = require(self.manager, "cpu_block_pool")
        self.num_slots = self._pool.num_gpu_blocks
        require(self._pool, "cached_block_hash_to_block.get_one_block")
        require(self.manager, "_store_event_to_blocks")

    def locked(self) -> AbstractContextManager[None]:
        return nullcontext()

    def slots_with(self, keys: Iterable[bytes]) -> list[int]:
        blocks = map(require(self._pool, "cached_block_hash_to_block.get_one_block"), keys)
        return [block.block_id for block in blocks if block is not None]

    def being_written(self, slots: Iterable[int]) -> list[int]:
        stores = self.manager._store_event_to_blocks.values()
        targets = {slot for store in stores for slot in store.cpu_block_ids}
        return [slot for slot in slots if slot in targets]

    def take(self, slots: Iterable[int]) -> list[int]:
        blocks = [block for slot in slots if not (block := self._pool.blocks[slot]).ref_cnt]
        taken = [block.block_id for block in blocks]
        self._pool.evict_blocks(set(taken))
        require(self._pool, "touch")(blocks)
        return taken

    def give_back(self, slots: Collection[int]) -> None:
        self._pool.free_blocks([self._pool.blocks[slot] for slot in slots])


def has_offloading_pool(offloading: KVConnector) -> bool:
    """False for `FSOffloadingSpec`, and for a plugin's manager."""
    manager = require(offloading, "connector_scheduler.manager")
    return _is_exactly(manager, _CPU_MANAGER) or is_tiered(offloading)


def is_tiered(offloading: KVConnector) -> bool:
    return _is_exactly(require(offloading, "connector_scheduler.manager"), _TIERING_MANAGER)


def secondary_tiers(offloading: KVConnector) -> Sequence[object]:
    manager = require(offloading, "connector_scheduler.manager")
    return require(manager, "secondary_tiers") if is_tiered(offloading) else ()


def folder_of(tier: object) -> str | None:
    """Return how the paths of a file tier begin. None is for a read-only tier, or another kind."""
    mode = connector_probes.TIER_ACCESS_MODE.read(tier)
    if not _is_exactly(tier, _FILE_TIER) or (mode and not require(mode, "can_write")):
        return None
    return cast(str, require(tier, "file_mapper.base_path"))


def keys_of(block_hashes: Sequence[bytes], num_groups: int) -> list[bytes]:
    """Return the keys that a request's copies can have, in either pool or in a file tier."""
    endings = [group.to_bytes(4, "big") for group in range(num_groups)]
    return [block_hash + ending for ending in endings for block_hash in block_hashes]


def host_tensors(connector: KVConnector) -> Iterator[torch.Tensor]:
    """Yield a worker's share of its connector's pool. Each tensor has a row for each slot.

    Raises `MissingHookError` for a plugin's copier, and for a pool that lies on a disk.
    """
    if connector_probes.SIMPLE_OFFLOAD_SCHEDULER.exists_on(connector):
        yield from require(_of_vllm(connector, "worker_handler"), "cpu_kv_caches.values")()
        return
    copier = _of_vllm(connector, "connector_worker.worker")
    if (endpoint := connector_probes.HOST_ENDPOINT.read(copier)) is not None:
        yield from require(endpoint, "_cpu_tensors")
        return
    storer = store_handler(copier)
    yield from connector_probes.COPY_TARGETS.read(storer) or require(storer, "cpu_tensors")


def store_handler(copier: object) -> object:
    """Return the part of an `OffloadingConnector`'s copier that writes to the pool."""
    by_direction = connector_probes.COPIERS_BY_DIRECTION.read(copier)
    storer = by_direction.get(("GPU", "CPU")) if by_direction else require(copier, "_store_handler")
    if not _is_vllms(storer):
        raise MissingHookError("SingleDirectionOffloadingHandler")
    return storer


def _of_vllm(connector: KVConnector, path: str) -> object:
    if not _is_vllms(copier := require(connector, path)):
        raise MissingHookError(path)
    return copier


def _is_vllms(copier: object) -> bool:
    """A vendor's class can have tensors of the same names, whose rows are not slots."""
    return type(copier).__module__.startswith("vllm.")


def _is_exactly(instance: object, dotted_name: str) -> bool:
    """A subclass can keep copies somewhere else."""
    return f"{type(instance).__module__}.{type(instance).__qualname__}" == dotted_name
