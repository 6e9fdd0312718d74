"""What a worker finds in its cache, and the audit that the engine makes of it."""

from typing import NamedTuple, TypedDict

from kvscrub.adapters.block_ids import IdArray


class LayerBlocks(NamedTuple):
    """Blocks for which the scan found something in exactly these layers."""

    layers: list[str]
    block_ids: IdArray


class CacheScan(NamedTuple):
    """One worker's answer to the engine."""

    rank: int
    free_with_data: list[LayerBlocks]
    non_finite: list[LayerBlocks]
    null_block: list[LayerBlocks]
    unread_layers: list[str]


class Finding(TypedDict):
    """Blocks of one worker that the same requests hold, and that were found in the same layers."""

    engine: int
    """The data-parallel index."""
    rank: int
    layers: list[str]
    """In the model's order."""
    blocks: list[int]
    requests: list[str]
    """Empty for a free block, and for one that only the prefix cache keeps."""


class Audit(TypedDict):
    """The result of `kvscrub.audit`. Programs read it, so add keys and change none."""

    free_with_data: list[Finding]
    non_finite: list[Finding]
    null_block: list[Finding]
    """The layers that read a NaN or an infinity in block 0, which belongs to no request."""
    corrupt: list[Finding]
    """The blocks that do not match their checksums. No layer is named: a checksum covers all."""
    verified_blocks: int
    """The blocks that were compared with their checksums."""
    unread_layers: list[str]
    """Layers that were not searched for non-finite values, because they hold no plain floats."""
    cached_blocks: int
    """The blocks that only the prefix cache keeps. They have the data of earlier requests."""
    oldest_cached_seconds: float | None
    """The longest time for which no request has held one of those."""
    held_blocks: int
    """The blocks that a request or a KV transfer holds."""
