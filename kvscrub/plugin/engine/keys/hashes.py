"""Puts a key into a request's block hashes, by an exclusive or with each of them.

vLLM hashes a prompt in another thread or process, perhaps before an update. A key can be put on
such hashes afterwards, or exchanged for another, without hashing the tokens again. The KV events'
other fields, from which routers compute hashes of their own, stay as they are.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import Request
from kvscrub.plugin.patching import Attachment, replaced

STOCK = 0
"""The key that leaves vLLM's hashes as they are."""
KEY_BITS = 256

_KEY: Attachment[int] = Attachment("key")


def key_of(request: Request) -> int:
    return _KEY.get_or(request, STOCK)


def set_key(request: Request, key: int, hash_block_size: int) -> None:
    """Put the key, in place of the last one, on the request's hashes and on all its later ones."""
    if key == key_of(request):
        return
    # In place, because connectors keep this list.
    hashes = cast("list[bytes]", request.block_hashes)
    hashes[:] = _with_key(hashes, key ^ key_of(request))
    if not _KEY.is_set(request) and (hasher := require(request, "_block_hasher")):
        vars(request)["_block_hasher"] = partial(_hash_new_blocks, hasher, hash_block_size)
    _KEY.set(request, key)


def _hash_new_blocks(
    original: Callable[[Request], list[bytes]], hash_block_size: int, request: Request
) -> list[bytes]:
    """vLLM calls this for every new token."""
    hashes = request.block_hashes
    if (len(hashes) + 1) * hash_block_size > request.num_tokens:
        return []
    key = key_of(request)
    # The next hash chains from the last one, which must be vLLM's own for that.
    with replaced(request, "block_hashes", [*hashes[:-1], *_with_key(hashes[-1:], key)]):
        return _with_key(original(request), key)


def _with_key(hashes: Sequence[bytes], key: int) -> list[bytes]:
    if not hashes:
        return []
    size = len(hashes[0])
    key &= (1 << 8 * size) - 1
    return [(int.from_bytes(one, "big") ^ key).to_bytes(size, "big") for one in hashes]
