"""Tells whether a connector's files are this engine's own, or may be another engine's."""

import fcntl
import os
import secrets
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Protocol, cast

import numpy as np
import numpy.typing as npt

from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.protocols import KVConnector

_EXACT_SPECS = ("CPUOffloadingSpec", "TieringOffloadingSpec", "FSOffloadingSpec")
_EXACT_TIERS = ("example", "fs")
"""The other tiers hold peers' copies too, and do not tell when a copy was written."""
_CLAIM_FILE = ".kvscrub-last-engine"


class _FileMapper(Protocol):
    def get_config_file_path(self) -> str: ...
    def get_file_name(self, key: bytes) -> str: ...


def has_only_exact_tiers(offloading: KVConnector) -> bool:
    """Whether a load is either this engine's own copy, or a file that `OffloadedFiles` finds."""
    with suppress(MissingHookError):
        OffloadedFiles(offloading)
        setting = _settings_of(offloading)
        return setting("spec_name", _EXACT_SPECS[0]) in _EXACT_SPECS and all(
            tier in _EXACT_TIERS for tier in _tier_types(offloading)
        )
    return False


def has_only_own_memory(offloading: KVConnector) -> bool:
    """Whether everything that it stores ends with the engine."""
    spec = _settings_of(offloading)("spec_name", _EXACT_SPECS[0])
    return spec in _EXACT_SPECS[:2] and not _tier_types(offloading)


class FolderClaim:
    """Tells whether another engine has used a folder at any time since this one started.

    Each engine holds a shared lock on one file there, and writes an id of its own into it. So a new
    engine sees an earlier one by its lock, and the earlier one sees the new one by the id.
    """

    def __init__(self, folder: Path, must_be_empty: bool) -> None:
        self._path, self._id = folder / _CLAIM_FILE, secrets.token_hex(16).encode()
        self._was_alone = False
        # A folder that is read-only, or has no locks, counts as shared.
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, file)
            was_alone = False
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.pwrite(file, self._id, 0)
                was_alone = True
            fcntl.flock(file, fcntl.LOCK_SH)
            if not was_alone:
                os.pwrite(file, self._id, 0)
            has_old_files = must_be_empty and any(one != self._path for one in folder.iterdir())
            self._was_alone = was_alone and not has_old_files

    def is_shared(self) -> bool:
        with suppress(OSError):
            return not self._was_alone or self._path.read_bytes() != self._id
        return True


def folders_of(connector: KVConnector) -> list[Path]:
    """Return where a connector with exact loads has files that other engines can replace."""
    if _is_example(connector):
        return [Path(str(_settings_of(connector)("shared_storage_path", "/tmp")))]
    with suppress(MissingHookError):
        return [Path(one.get_config_file_path()).parent for one in _file_mappers(connector)]
    return []


def claim_folders(connector: KVConnector) -> list[FolderClaim]:
    """Only `OffloadedFiles` can tell an earlier run's files from this engine's, by their ages."""
    return [FolderClaim(folder, _is_example(connector)) for folder in folders_of(connector)]


def _is_example(connector: KVConnector) -> bool:
    return any(cls.__name__ == "ExampleConnector" for cls in type(connector).__mro__)


class OffloadedFiles:
    """vLLM skips a block whose file exists, so the file can have the copy of an earlier run."""

    def __init__(self, offloading: KVConnector) -> None:
        self._mappers = list(_file_mappers(offloading))
        self.hashes_per_file: dict[int, int] = {}
        """By cache group. It is empty if no tier has files."""
        if self._mappers:
            for group in require(offloading, "connector_scheduler.config.kv_group_configs"):
                size = connector_probes.HASHES_PER_OFFLOADED_BLOCK.read(group)
                size = size or require(group, connector_probes.HASHES_PER_CHUNK.name)
                self.hashes_per_file[require(group, "group_idx")] = size

    def last_hashes(
        self, blocks: Iterable[bytes], prefix: Sequence[bytes], group: int
    ) -> list[set[bytes]]:
        """For each block's hash in a prefix, return the hashes with which its file could end.

        A file has a chunk of several blocks, or the part of a chunk with which a prompt ended.
        """
        size = self.hashes_per_file[group]
        chunk_ends = chain.from_iterable(repeat(end, size) for end in prefix[size - 1 :: size])
        end_of = dict(zip(prefix, chunk_ends, strict=False))
        return [{one, end_of.get(one, one)} for one in blocks]

    def ages(self, last_hashes: Sequence[bytes], group: int) -> npt.NDArray[np.float64]:
        """Return the seconds since the file that ends with each hash was written, or else -inf."""
        from vllm.v1.kv_offload.base import make_offload_key

        ages = np.full(len(last_hashes), -np.inf)
        for mapper in self._mappers:
            now = None
            for index, last_hash in enumerate(last_hashes):
                path = Path(mapper.get_file_name(make_offload_key(last_hash, group)))
                with suppress(OSError):
                    written = path.stat().st_mtime
                    now = now or _present_time_in(path.parent)
                    ages[index] = max(ages[index], now - written)
        return ages


def _present_time_in(folder: Path) -> float:
    """A file server has a clock of its own. A folder that is read-only leaves only this host's."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_mtime
    return time.time()


def _file_mappers(offloading: KVConnector) -> Iterator[_FileMapper]:
    manager = require(offloading, "connector_scheduler.manager")
    if _settings_of(offloading)("spec_name", None) == "FSOffloadingSpec":
        lookup = require(manager, connector_probes.FILE_LOOKUP.name)
        yield require(lookup, connector_probes.FILE_LOOKUP_MAPPER.name)
    elif "fs" in _tier_types(offloading):
        tiers = zip(_tier_types(offloading), require(manager, "secondary_tiers"), strict=True)
        yield from (require(tier, "file_mapper") for kind, tier in tiers if kind == "fs")


def _tier_types(offloading: KVConnector) -> list[object]:
    tiers = _settings_of(offloading)("secondary_tiers", None)
    return [tier.get("type") for tier in tiers] if isinstance(tiers, list) else []


def _settings_of(offloading: KVConnector) -> Callable[[str, object], object]:
    path = "_kv_transfer_config.get_from_extra_config"
    return cast("Callable[[str, object], object]", require(offloading, path))
