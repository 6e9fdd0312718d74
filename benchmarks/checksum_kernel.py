"""How fast the checksum kernel reads, beside vLLM's `layers_checksum` and a plain read.

It needs an NVIDIA GPU with 16 GB free, and vLLM 0.36. Both kernels are timed alone, with their ids
on the device. A plain read of as many bytes in one piece is 100%.
The last two columns are for a worker's whole read, with its copies there and back.
"""

import random
from array import array
from functools import partial
from typing import NamedTuple

import torch

from kvscrub.adapters.checksums import Part
from kvscrub.adapters.layout import plan_layout
from kvscrub.commands.bench.timing import Call, CallFactory, Timing, time_alternately
from kvscrub.cuda.checksum_tiles import PartRanges
from kvscrub.cuda.reader import GroupLaunch, Records, TritonReader

CALLS, TOKENS, DTYPE = 15, 16, torch.bfloat16
DEVICE = torch.device("cuda", 0)


class Geometry(NamedTuple):
    layers: int
    heads: int
    values_per_head: int
    num_blocks: int
    id_counts: tuple[int, ...]


GEOMETRIES = {
    "dense": Geometry(32, 8, 256, 4096, (4, 128, 2048)),
    "MLA": Geometry(61, 1, 576, 8192, (4, 192, 4096)),
    "small": Geometry(24, 1, 128, 65_536, (4, 2048, 32_768)),
}


class Cache:
    """Each `prepare` method draws fresh ids, so that no block is still in the GPU's own cache."""

    def __init__(self, geometry: Geometry) -> None:
        shape = geometry.num_blocks, 1, geometry.heads, TOKENS, geometry.values_per_head
        self._layers = [
            torch.randn(shape, dtype=DTYPE, device=DEVICE) for _ in range(geometry.layers)
        ]
        self.layout = plan_layout(self._layers, geometry.num_blocks)
        self._launch = GroupLaunch([PartRanges(self.layout.ranges, True, DTYPE)], DEVICE)
        self._reader = TritonReader({0: [Part(self.layout, True, DTYPE)]}, DEVICE)
        table = [[one.data_ptr(), at * geometry.heads, 0] for at, one in enumerate(self._layers)]
        self._vllms_table = torch.tensor(table, device=DEVICE)
        self._unanswered: list[Call] = []

    def prepare_kernel(self, count: int) -> Call:
        records, stream = Records(count, DEVICE), torch.cuda.current_stream().cuda_stream
        records.ids[:] = self._draw(count)
        records.send()
        return lambda: self._launch(records.address, count, stream)

    def prepare_vllms_kernel(self, count: int) -> Call:
        from vllm.distributed.kv_transfer.kv_checksum.kernels import DCPLayout, layers_checksum

        ids = torch.tensor(self._draw(count), device=DEVICE)
        rows = ids, torch.zeros_like(ids), torch.full_like(ids, TOKENS)
        pieces, sums = self._layers[0].view(torch.int64), torch.zeros_like(ids)[:, None]
        layout = DCPLayout(rank=0, size=1, interleave=1)
        return partial(layers_checksum, pieces, self._vllms_table, *rows, sums, True, layout)

    def prepare_whole_read(self, count: int) -> Call:
        while self._unanswered:
            self._unanswered.pop()()
        ids = {0: array("I", self._draw(count))}
        return lambda: self._unanswered.append(self._reader.start(ids))

    def _draw(self, count: int) -> list[int]:
        return random.sample(range(self.layout.num_blocks), count)


def device_us(timing: Timing) -> float:
    return (timing["device_us"] or timing["done_us"])["median"]


def prepare_plain_read(values: torch.Tensor, num_bytes: int) -> Call:
    count = num_bytes // values.itemsize
    first = random.randrange(0, len(values) - count, 1024)
    return values[first : first + count].sum


def print_rows(name: str, geometry: Geometry, values: torch.Tensor) -> None:
    cache = Cache(geometry)
    for count in geometry.id_counts:
        num_bytes = count * cache.layout.bytes_per_block
        calls: dict[str, CallFactory] = {
            "plain": partial(prepare_plain_read, values, num_bytes),
            "kvscrub": partial(cache.prepare_kernel, count),
            "vLLM": partial(cache.prepare_vllms_kernel, count),
            "whole": partial(cache.prepare_whole_read, count),
        }
        plain, *kernels, whole = time_alternately(calls, DEVICE, CALLS, num_bytes).values()
        cells = [f"{num_bytes / device_us(plain) / 1e3:,.0f} GB/s"] + [
            f"{us:,.1f} µs, {device_us(plain) / us:.0%}" for us in map(device_us, (*kernels, whole))
        ]
        row = name, f"{count:,}", f"{num_bytes / 1e6:,.1f}", *cells
        print(f"| {' | '.join(row)} | {whole['host_us']['median']:,.0f} µs |", flush=True)


def main() -> None:
    values = torch.randn(5 << 28, device=DEVICE)
    print(torch.cuda.get_device_name())
    print("| Pages | Blocks | MB | Plain read | kvscrub's kernel | vLLM's | Whole read | Host |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, geometry in GEOMETRIES.items():
        print_rows(name, geometry, values)


if __name__ == "__main__":
    main()
