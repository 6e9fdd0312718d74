"""vLLM's caches of images, audio and video, none of which can be asked to drop one entry.

The processor's cache has one of three forms. With several API servers, each has a whole cache of
its own. With one, the API server keeps only the keys, and the data lies in the engine (`lru`) or
in shared memory (`shm`). The encoder cache is the scheduler's index of tensors in the workers.
"""

import re
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from uuid import uuid4

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.versions import is_before

_LIKE_A_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{128}")


def may_be_taken_for_a_hash(client_id: str) -> bool:
    """From 0.35, vLLM marks ids and hashes apart."""
    # A router can pad a short hash of its own with zeros. No hash of vLLM's ends in that many.
    is_padded = client_id.endswith("0" * 16)
    return is_before(0, 35) and bool(_LIKE_A_HASH.fullmatch(client_id)) and not is_padded


def processor_caches(renderer: object) -> list[object]:
    """A second cache serves the calls that render a prompt without running it."""
    second = probes.RENDER_ONLY_CACHE.read(renderer)
    if processor := probes.RENDER_ONLY_PROCESSOR.read(renderer):
        second = require(processor, "cache")
    return [one for one in (require(renderer, "mm_processor_cache"), second) if one is not None]


def is_in_shared_memory(cache: object) -> bool:
    return probes.SHARED_MEDIA_STORE.exists_on(cache)


def cached_keys(cache: object) -> Collection[str]:
    """Return a live view of the keys of a processor's cache, or of the engine's half of one."""
    keys: Collection[str] = require(cache, "_p0_cache" if is_in_shared_memory(cache) else "_cache")
    return keys


def drop_from_processor_cache(cache: object, keys: Iterable[str]) -> None:
    if (store := probes.SHARED_MEDIA_STORE.read(cache)) is None:
        for key in keys:
            require(cache, "_cache").pop(key, None)
        return
    # A worker may have yet to read the bytes, and the ring buffer frees them only in order. So the
    # entry stays, under a key that no request can name.
    by_key, by_id = require(store, "key_index"), require(store, "id_index")
    for key in keys:
        require(cache, "_p0_cache").pop(key, None)
        if key in by_key:
            unnamed = uuid4().hex
            _, entry_id = by_key[unnamed] = by_key.pop(key)
            by_id[entry_id] = unnamed


def encoder_role(config: VllmConfig) -> str | None:
    """Return `ec_producer`, `ec_consumer` or `ec_both`, if there is an encoder-cache connector."""
    connector = config.ec_transfer_config
    return None if connector is None else require(connector, "ec_role")


def is_in_encoder_pair(config: VllmConfig) -> bool:
    return encoder_role(config) in ("ec_producer", "ec_consumer")


def has_only_shapes(renderer: object, modality: str, items: object) -> bool:
    """Whether these items of a prompt stand for outputs that an encoder has made."""
    if not isinstance(items, Mapping):
        return False
    parser = require(require(renderer, "get_mm_processor")(), "info.data_parser")
    fields_of = probes.METADATA_FIELDS.read(parser)
    return fields_of is not None and items.keys() <= fields_of(modality)


def keeps_references_apart() -> bool:
    """If not, a reference can get another's shape, or replace a cached item that has its hash."""
    return not is_before(0, 35)


def names_from_encoder(request: object) -> list[str]:
    """Return those that the request's `ec_transfer_params` have. A client can send anything."""
    sampling = require(request, "sampling_params")
    extra = require(sampling, "extra_args") if sampling else None
    if not isinstance(transfer := (extra or {}).get("ec_transfer_params"), dict):
        return []
    # A connector may use a name as that of a folder.
    return [name for name in transfer if isinstance(name, str) and "/" not in name]


def keeps_encoder_outputs(manager: object) -> bool:
    """An encoder-decoder model's outputs serve only the request that they were computed for."""
    from vllm.v1.core.encoder_cache_manager import EncoderDecoderCacheManager

    return not isinstance(manager, EncoderDecoderCacheManager)


def is_vllms_encoder_cache(manager: object) -> bool:
    from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

    return type(manager) is EncoderCacheManager


def evict_encoder_outputs(manager: object, keys: Iterable[str]) -> list[str]:
    """Evict those that no request is using. Return all that the workers have yet to drop."""
    unused: MutableMapping[str, int] = require(manager, "freeable")
    cached, freed = require(manager, "cached"), require(manager, "freed")
    for key in [key for key in keys if key in unused]:
        if evict := probes.EVICT_ENCODER_OUTPUT.read(manager):
            evict(key, report=True)
            continue
        vars(manager)["num_free_slots"] += unused.pop(key)
        (probes.ENCODER_OUTPUT_SIZES.read(manager) or {}).pop(key, None)
        del cached[key]
        freed.append(key)
    return [key for key in freed if key not in cached]
