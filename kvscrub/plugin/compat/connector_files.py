"""The tiers of an `OffloadingConnector`, and the files that it shares with other engines."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from os import fstat
from pathlib import Path
from typing import Protocol

from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.protocols import KVConnector

_EXACT_SPECS = ("CPUOffloadingSpec", "TieringOffloadingSpec", "FSOffloadingSpec")
_EXACT_TIERS = ("example", "fs")
"""The other tiers hold peers' copies too, and do not tell when a copy was written."""


class _FileMapper(Protocol):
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


class OffloadedFiles:
    """vLLM never overwrites a block's file, so the file has the copy of whoever wrote it first."""

    def __init__(self, offloading: KVConnector) -> None:
        self._mappers = list(_file_mappers(offloading))
        self.tokens_per_file: dict[int, int] = {}
        """By cache group. It is empty if no tier has files."""
        if self._mappers:
            for group in require(offloading, "connector_scheduler.config.kv_group_configs"):
                size = connector_probes.OFFLOADED_BLOCK_SIZE.read(group)
                size = size or require(group, connector_probes.OFFLOADED_CHUNK_SIZE.name)
                self.tokens_per_file[require(group, "group_idx")] = size

    def age(self, last_hash: bytes, group: int) -> float | None:
        """Return the seconds since the oldest file that ends with this block was written.

        A file server has a clock of its own, so a temporary file tells the present time.
        """
        from vllm.v1.kv_offload.base import make_offload_key

        ages = []
        for mapper in self._mappers:
            path = Path(mapper.get_file_name(make_offload_key(last_hash, group)))
            with suppress(OSError), tempfile.TemporaryFile(dir=path.parent) as now:
                ages.append(fstat(now.fileno()).st_mtime - path.stat().st_mtime)
        return max(ages, default=None)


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
    setting: Callable[[str, object], object]
    setting = require(offloading, "_kv_transfer_config.get_from_extra_config")
    return setting
