"""Clearing blocks by id, clearing them all, and finding the dirty ones."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import torch

from kvscrub.adapters.selection import create_zeroer
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.commands.bench.comparison import (
    KVSCRUB,
    Bench,
    Comparison,
    WrongBytesError,
    counted,
    too_large,
)
from kvscrub.commands.bench.geometries import GEOMETRIES, Geometry
from kvscrub.commands.bench.peers import check_peer, describe_failure
from kvscrub.commands.bench.stock_zeroer import create_stock_zeroer
from kvscrub.commands.bench.timing import Call
from kvscrub.commands.installation import version_of

Clear = Callable[[list[int]], object]

VLLM, SLICE_LOOP, PLAIN_FILL, PLAIN_READ = "vLLM", "slice loop", "plain fill", "plain read"
_MOST_SLICE_WRITES = 20_000
_PAGE = 4096


def time_blocks(bench: Bench, geometries: Sequence[Geometry] = GEOMETRIES) -> Iterator[Comparison]:
    for geometry in geometries:
        # The other half is for the plain fill.
        num_blocks = min(geometry.num_blocks, bench.memory // 2 // geometry.bytes_per_block)
        if num_blocks < 2:
            yield too_large("zero_block_ids", geometry.name)
        else:
            yield from _Cache(bench, geometry, num_blocks).comparisons()
            bench.release_cached_memory()


class _Cache:
    def __init__(self, bench: Bench, geometry: Geometry, num_blocks: int) -> None:
        self._bench, self._geometry, self._num_blocks = bench, geometry, num_blocks
        self._layers = geometry.allocate(num_blocks, bench.device)
        size = num_blocks * geometry.bytes_per_block
        self._plain = torch.ones(size, dtype=torch.uint8, device=bench.device)

    def comparisons(self) -> Iterator[Comparison]:
        name = self._geometry.name
        with closing(create_zeroer(self._layers, self._num_blocks, self._bench.backend)) as zeroer:
            zeroer.warmup()
            stock = self._stock_zeroer()
            for count in self._geometry.id_counts:
                case = f"{name}, {counted(count, 'id')} of {self._num_blocks:,}"
                if count < self._num_blocks:
                    yield self._by_id(zeroer, stock, case, count)
                else:
                    yield too_large("zero_block_ids", case)
            yield from self._whole(zeroer, f"{name}, {counted(self._num_blocks, 'block')}")

    def _stock_zeroer(self) -> Clear | str:
        """Return vLLM's zeroer, or the reason why there is none."""
        if version_of("vllm") is None:
            return "it is not installed"
        try:
            return create_stock_zeroer(self._layers, self._num_blocks, self._bench.backend)
        except NotImplementedError as error:
            return str(error)
        except Exception as error:
            return describe_failure(error)

    def _by_id(
        self, zeroer: KVBlockZeroer, stock: Clear | str, case: str, count: int
    ) -> Comparison:
        if not self._clears_exactly(zeroer.zero_block_ids, count):
            raise WrongBytesError(f"zero_block_ids cleared the wrong bytes: {case}")
        clears: dict[str, Clear] = {KVSCRUB: zeroer.zero_block_ids}
        not_run = {}
        writes = count * len(self._layers)
        loop = self._slice_loop if writes <= _MOST_SLICE_WRITES else f"{writes:,} writes a call"
        for name, peer in ((VLLM, stock), (SLICE_LOOP, loop)):
            if isinstance(peer, str):
                not_run[name] = peer
            elif fault := check_peer(partial(self._clears_exactly, peer, count)):
                not_run[name] = fault
            else:
                clears[name] = peer

        num_bytes = count * zeroer.bytes_per_block
        implementations = {
            name: partial(self._with_ids, clear, count) for name, clear in clears.items()
        }
        implementations[PLAIN_FILL] = partial(self._plain_fill, num_bytes)
        return self._bench.compare(
            "zero_block_ids", case, num_bytes, implementations, not_run, [KVSCRUB, VLLM]
        )

    def _whole(self, zeroer: KVBlockZeroer, case: str) -> Iterator[Comparison]:
        self._make_dirty()
        zeroer.clear_all()
        if any(layer.amax() for layer in self._layers):
            raise WrongBytesError(f"clear_all left data: {case}")
        size = len(self._plain)
        fills = {KVSCRUB: lambda: zeroer.clear_all, PLAIN_FILL: lambda: self._plain.zero_}
        yield self._bench.compare("clear_all", case, size, fills)

        # One dirty byte at the very end, so that nothing can stop reading early.
        self._layers[-1][-1, -1] = 1
        if zeroer.dirty_block_ids() != [self._num_blocks - 1]:
            raise WrongBytesError(f"dirty_block_ids named the wrong blocks: {case}")
        words = self._plain[: size // 4 * 4].view(torch.float32)
        reads = {
            KVSCRUB: lambda: zeroer.dirty_block_ids,
            PLAIN_READ: lambda: lambda: words.sum().item(),
        }
        yield self._bench.compare("dirty_block_ids", case, size, reads)

    def _slice_loop(self, block_ids: list[int]) -> None:
        rows = self._geometry.rows_per_block
        for layer in self._layers:
            for block_id in block_ids:
                layer[block_id * rows : (block_id + 1) * rows].zero_()

    def _with_ids(self, clear: Clear, count: int) -> Call:
        return partial(clear, random.sample(range(self._num_blocks), count))

    def _plain_fill(self, num_bytes: int) -> Call:
        """Return a fill of as many bytes, at a random offset, rounded up to whole pages.

        torch halves a large fill until it has 32-bit offsets, and an unaligned half is slow.
        """
        start = random.randrange(0, len(self._plain) - num_bytes + 1, _PAGE)
        return self._plain[start : start + -(-num_bytes // _PAGE) * _PAGE].zero_

    def _clears_exactly(self, clear: Clear, count: int) -> bool:
        # Never the last block, since a write past its end would go unseen.
        block_ids = random.sample(range(self._num_blocks - 1), count)
        expected = torch.ones(self._num_blocks, dtype=torch.uint8)
        expected[block_ids] = 0
        self._make_dirty()
        clear(block_ids)
        by_block = (layer.view(self._num_blocks, -1, layer.shape[1]) for layer in self._layers)
        return all(
            extreme.cpu().equal(expected)
            for blocks in by_block
            for extreme in (blocks.amin((1, 2)), blocks.amax((1, 2)))
        )

    def _make_dirty(self) -> None:
        for layer in self._layers:
            layer.fill_(1)
