"""Adds to a block's hash what vLLM leaves out, although the block's contents depend on it.

| What a request carries                            | What vLLM's hash does          | Until   |
|---------------------------------------------------|--------------------------------|---------|
| A mask that mixes token ids with embeddings       | Leaves it out                  | Not yet |
| Several images in the prompt's unfinished block   | Has only the last of them      | 0.30    |
| A salt that is also an adapter's name             | Takes the one for the other    | 0.30    |
| More streamed input, which replaces a last token  | Keeps the token that was there | 0.31    |
| A colour to put behind a transparent image        | Leaves it out                  | 0.26    |

Every other request keeps vLLM's own hashes. `frontend/media.py` deals with clients' ids for images.
"""

import hashlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import Request, Scheduler
from kvscrub.plugin.compat.versions import is_before

_WHITE = (255, 255, 255)


def patch_extra_keys(module: ModuleType) -> None:
    """These run for every block, so they are plain closures and not `patching.wrap`."""
    embeds_keys = require(module, "_gen_prompt_embeds_extra_hash_keys")
    media_keys = require(module, "_gen_mm_extra_hash_keys")

    def embeds_keys_with_mask(request: Any, start: int, end: int) -> list[object]:  # noqa: ANN401
        if request.prompt_embeds is None:
            return []
        keys: list[Any] = embeds_keys(request, start, end)
        if not any(mask := (request.prompt_is_token_ids or ())[start:end]):
            return keys
        # The key keeps its form, because KV events publish it. From 0.31 it has a tag.
        (key,) = keys
        digest = hashlib.sha256((key if isinstance(key, bytes) else key[1]) + bytes(mask)).digest()
        return [digest if isinstance(key, bytes) else (key[0], digest)]

    def keys_of_all_media(request: Request, start: int, end: int, first_item: int) -> object:
        return media_keys(request, start, end, max(first_item, 0))

    vars(module)["_gen_prompt_embeds_extra_hash_keys"] = embeds_keys_with_mask
    if is_before(0, 31):
        vars(module)["_gen_mm_extra_hash_keys"] = keys_of_all_media


def patch_image_loader(module: ModuleType) -> None:
    """vLLM hashes an image's file, and not the pixels that it has made of that."""
    loader_class = require(module, "ImageMediaIO")
    load_bytes = require(loader_class, "load_bytes")

    def load_with_background(loader: object, data: bytes) -> object:
        image = load_bytes(loader, data)
        if (colour := require(loader, "rgba_background_color")) != _WHITE:
            image.original_bytes = data + bytes(colour)
        return image

    if is_before(0, 27):
        loader_class.load_bytes = load_with_background


def keeps_hash_of_replaced_token() -> bool:
    return is_before(0, 32)


def rehash_replaced_token(
    scheduler: Scheduler, original: Callable[..., object], session: Request, update: object
) -> object:
    """Wraps `_update_request_as_session`, which drops the tokens that no step has computed."""
    block_size = require(scheduler, "kv_cache_manager.block_pool.hash_block_size")
    del require(session, "block_hashes")[session.num_computed_tokens // block_size :]
    return original(session, update)


class NameClashes:
    """Tells a salt from an adapter of the same name. Whichever came first keeps vLLM's hashes."""

    def __init__(self, was_salt: Callable[[str], bool]) -> None:
        self._was_salt = was_salt
        self._salt_came_first: dict[str, bool] = {}
        """By adapter name."""

    @staticmethod
    def is_needed(scheduler: Scheduler) -> bool:
        return is_before(0, 31) and require(scheduler, "vllm_config.lora_config") is not None

    def note_request(self, request: Request) -> None:
        """Call this once the request's tenant is known, because it can change the salt."""
        adapter, salt = require(request, "lora_request"), request.cache_salt
        if adapter and not salt:
            name = adapter.lora_name
            if not self._salt_came_first.setdefault(name, self._was_salt(name)):
                return
            request.cache_salt = "kvscrub-adapter"
        elif not adapter and isinstance(salt, str) and self._salt_came_first.get(salt) is False:
            request.cache_salt = f"kvscrub-salt-{salt}"
        else:
            return
        require(request, "block_hashes").clear()
        require(request, "update_block_hashes")()
