"""Which bytes of its slots a store of `OffloadingConnector` leaves unwritten.

In each of the pool's tensors, a slot has one page for each block of a chunk. Any cache group can
receive the slot, so it fits the largest. A store leaves a *gap* in three cases:

- Its group has no layer in one of the tensors, because other groups have more layers.
- Its group's pages are padded, as a Mamba layer's are, and vLLM does not copy the padding.
- Before 0.34, it skips the null blocks at the start of a chunk, such as those behind a window.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.connector_pools import host_tensors, store_handler
from kvscrub.plugin.compat.protocols import KVConnector

Slots = npt.NDArray[np.int64]


class Gap(NamedTuple):
    rows: npt.NDArray[np.uint8]
    """The same part of every slot in the pool."""
    slots: Slots


class Store(NamedTuple):
    slots: Slots
    group_sizes: Sequence[int]
    first_blocks: Sequence[int]
    """For each cache group, the place in its request of the first block that is stored."""


class SlotLayout:
    """The constructor raises `MissingHookError` unless the worker has vLLM's own copier."""

    def __init__(self, connector: KVConnector) -> None:
        tensors, spec = list(host_tensors(connector)), require(connector, "connector_worker.spec")
        self.copier = require(connector, "connector_worker.worker")
        self.num_slots = len(tensors[0])
        self._has_one_method = connector_probes.COPIERS_BY_DIRECTION.exists_on(self.copier)
        self.submit_method = "transfer_async" if self._has_one_method else "submit_store"
        for method in (self.submit_method, "get_finished", "wait"):
            require(self.copier, method)
        self._blocks_per_chunk: int = connector_probes.BLOCKS_PER_CHUNK.read(spec) or require(
            spec, "block_size_factor"
        )
        self._pages = [
            torch.unflatten(tensor.view(torch.uint8), 1, (self._blocks_per_chunk, -1)).numpy()
            for tensor in tensors
        ]
        storer = store_handler(self.copier)
        self.is_canonical = connector_probes.CANONICAL_COPY_PLANS.read(storer) is not None
        """If so, every rank has the same tensors, and writes its own part of each page."""
        groups = connector_probes.LAYERS_BY_GROUP.read(storer) or require(
            storer, "kv_cache_groups_data_refs"
        )
        self._unfilled_by_group = [self._unfilled_by(layers) for layers in groups]
        self.can_have_gaps = self._blocks_per_chunk > 1 or any(self._unfilled_by_group)

    def _unfilled_by(self, layers: Sequence[object]) -> list[npt.NDArray[np.uint8]]:
        size = "mapping.canonical_page_size_bytes" if self.is_canonical else "page_size_bytes"
        filled = [0] * len(self._pages)
        for layer in layers:
            index = require(layer, "tensor_idx")
            filled[index] = max(filled[index], require(layer, size))
        rests = (pages[:, :, start:] for pages, start in zip(self._pages, filled, strict=True))
        return [rest for rest in rests if rest.size]

    def store_in(self, specs: Sequence[Any]) -> Store | None:
        """Read the arguments of `submit_method` that follow the job's id. None is for a load."""
        source, target = specs[0] if self._has_one_method else specs
        if self._has_one_method and source.medium() != "GPU":
            return None
        sizes = connector_probes.GROUP_BLOCK_COUNTS.read(source) or source.group_sizes
        return Store(target.block_ids, sizes, source.block_indices)

    def gaps_of(self, store: Store) -> Iterator[Gap]:
        """This shares the slots among the groups as vLLM's copier does."""
        per_chunk, end = self._blocks_per_chunk, 0
        for size, first_block, unfilled in zip(
            store.group_sizes, store.first_blocks, self._unfilled_by_group, strict=True
        ):
            if not size:
                continue
            # The blocks of the first and of the last chunk that are not part of this store.
            before, after = first_block % per_chunk, -(first_block + size) % per_chunk
            start, end = end, end + (before + size + after) // per_chunk
            slots = store.slots[start:end]
            yield from (Gap(rows, slots) for rows in unfilled)
            if before:
                yield from (Gap(pages[:, :before], slots[:1]) for pages in self._pages)
            if after:
                yield from (Gap(pages[:, -after:], slots[-1:]) for pages in self._pages)
