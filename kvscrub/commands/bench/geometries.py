"""The shapes of the caches that are timed."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Geometry:
    name: str
    row_bytes: tuple[int, ...]
    """One for each layer."""
    num_blocks: int
    id_counts: tuple[int, ...]
    rows_per_block: int = 1
    is_packed: bool = False
    """Whether a block's pages lie side by side in one slab, or each layer has its own tensor."""

    @property
    def bytes_per_block(self) -> int:
        return sum(self.row_bytes) * self.rows_per_block

    def allocate(self, num_blocks: int, device: torch.device) -> list[torch.Tensor]:
        def rows_of(width: int) -> torch.Tensor:
            # A spare row, since vLLM's older zeroers write past the end of a packed cache.
            shape = num_blocks * self.rows_per_block + 1, width
            return torch.empty(shape, dtype=torch.uint8, device=device)[:-1]

        if self.is_packed:
            return list(rows_of(sum(self.row_bytes)).split_with_sizes(self.row_bytes, dim=1))
        return [rows_of(width) for width in self.row_bytes]


GEOMETRIES = (
    Geometry("dense", (65_536,) * 32, 4096, (1, 4, 32, 512, 2048)),
    Geometry("hybrid", (32_768,) * 12, 1024, (1, 32, 256), rows_per_block=34),
    Geometry("packed", (37_376,) * 62 + (1168,) * 119, 8192, (1, 4, 512, 6870), is_packed=True),
    Geometry("unaligned", (65_540,) * 32, 1024, (1, 32, 512)),
    # These two show ten times the ids, and ten times the layers.
    Geometry("small", (4096,) * 24, 16_384, (256, 2560, 4096)),
    Geometry("deep", (4096,) * 240, 2048, (256,)),
)
