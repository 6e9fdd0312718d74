"""Keeps tenants' images, audio and video apart, and knows whose each cached item is.

vLLM keys an item by a hash of its contents, unless the client gives it an id (`uuid`). That id is
then the whole key of the processor's cache and of the encoder cache, and it stands for the item in
block hashes. So whoever uses an id second gets the item of whoever used it first.

kvscrub replaces the id before vLLM reads it, by a digest of the salt, the id and the contents. A
request that sends only the id gets the item that its own salt last sent with it. Without a salt,
an id stays as it is for the first contents that come with it, because routers predict block hashes
from such ids. It does so only if this server can tell that they are the first.

An encoder and the server that reads its outputs must agree on a key, and only one of them may know
the salt. Their keys leave it out. `encoder_names.py` has the rest.
"""

import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from threading import Lock
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.plugin.compat import entry_points, media_caches
from kvscrub.plugin.compat.connector_table import is_known_to_keep_no_store
from kvscrub.plugin.frontend import encoder_names
from kvscrub.plugin.messages.forget import NO_TENANT, Tenant, tenant_of
from kvscrub.plugin.messages.owners import Owners
from kvscrub.plugin.patching import Attachment, when_imported, wrap_method

MOST_IDS = 65_536
_KEY_PREFIX = "kvscrub-"
"""No client's id that starts with this is kept, so none can equal a key that replaces one."""
_Items = Mapping[str, Any]
"""By modality."""


class _SaltedItems(dict[str, Any]):
    """A prompt's `multi_modal_data`. vLLM passes that on to another thread without the salt."""

    tenant: Tenant


class _Id(NamedTuple):
    kept_for: str | None
    """The key of the contents for which the id is left as it is."""
    last_key: str


class _KeptIds:
    """A Bloom filter of 8 MiB. After millions of ids it takes some new ones for old ones."""

    def __init__(self) -> None:
        self._bits = np.zeros(1 << 23, np.uint8)

    def add_if_new(self, client_id: str) -> bool:
        digest = hashlib.sha256(client_id.encode(errors="backslashreplace")).digest()
        words = np.frombuffer(digest, np.uint32, count=4)
        places, masks = (words >> 3) % len(self._bits), (1 << (words & 7)).astype(np.uint8)
        is_new = not (self._bits[places] & masks).all()
        np.bitwise_or.at(self._bits, places, masks)
        return is_new


class Media:
    """The record of one renderer, which is what turns prompts into an engine's inputs."""

    def __init__(self, renderer: object) -> None:
        config = require(renderer, "config")
        self._caches = media_caches.processor_caches(renderer)
        self.has_encoder_store = config.ec_transfer_config is not None
        self.is_in_pair = media_caches.is_in_encoder_pair(config)
        # Another API server, or one that has filled a store, could have seen other contents first.
        kv_connector = config.kv_transfer_config and require(
            config, "kv_transfer_config.kv_connector"
        )
        self._sees_every_id = (
            require(config, "parallel_config._api_process_count") == 1
            and not self.has_encoder_store
            and (not kv_connector or is_known_to_keep_no_store(kv_connector))
        )
        self._lock = Lock()
        self._ids: OrderedDict[tuple[Tenant, str], _Id] = OrderedDict()
        self._kept_ids = _KeptIds()
        self._owners = [Owners() for _ in self._caches]
        self._unsent: dict[int, tuple[Tenant, list[str]]] = {}
        """The inputs that still exist, and count on the engine to have the data of these keys."""

    @property
    def is_in_shared_memory(self) -> bool:
        return any(map(media_caches.is_in_shared_memory, self._caches))

    def key_for(self, tenant: Tenant, modality: str, client_id: str, item: object) -> str:
        """`item` is None if the request has only the id."""
        name = _digest(tenant=f"{tenant:x}", modality=modality, id=client_id)
        scope = _digest(modality=modality, id=client_id) if self.is_in_pair else name
        key = None if item is None else _digest(name=scope, item=item)
        with self._lock:
            if known := self._ids.pop((tenant, name), None):
                known = known._replace(last_key=key or known.last_key)
            elif key:
                known = _Id(key if self._claim(tenant, client_id) else None, key)
            else:
                return name
            self._ids[tenant, name] = known
            if len(self._ids) > MOST_IDS:
                self._ids.popitem(last=False)
        return client_id if known.last_key == known.kept_for else known.last_key

    def _claim(self, tenant: Tenant, client_id: str) -> bool:
        """Return whether the id can stay as it is, because no cache has other contents under it.

        vLLM's key has no modality, and can outlast this server's record of the id.
        """
        if tenant or not self._sees_every_id or client_id.startswith(_KEY_PREFIX):
            return False
        is_like_a_hash = media_caches.may_be_taken_for_a_hash(client_id)
        return not is_like_a_hash and self._kept_ids.add_if_new(client_id)

    def may_keep_id_of_reference(self, client_id: str) -> bool:
        """An encoder without kvscrub publishes an item under its id."""
        is_safe = media_caches.keeps_references_apart() and not client_id.startswith(_KEY_PREFIX)
        return self.is_in_pair and is_safe

    def key_for_features(self, tenant: Tenant, client_hash: str) -> str:
        """For an item that was processed elsewhere, and whose hash is the client's word."""
        with self._lock:
            was_processed_here = any(owners.has(tenant, client_hash) for owners in self._owners)
        return client_hash if was_processed_here else _digest(tenant=f"{tenant:x}", id=client_hash)

    def note_processed(self, tenant: Tenant, inputs: Mapping[str, Any]) -> None:
        hashes, items = inputs["mm_hashes"], inputs["mm_kwargs"]
        keys = [key for of_modality in hashes.values() for key in of_modality]
        with self._lock:
            for cache, owners in zip(self._caches, self._owners, strict=True):
                owners.add(tenant, keys, media_caches.cached_keys(cache))
        if any(item is None for of_modality in items.values() for item in of_modality):
            self._unsent[id(items)] = tenant, keys
            weakref.finalize(items, self._unsent.pop, id(items), None)

    def drop(self, tenant: Tenant | None, also: Collection[str] = ()) -> list[str] | None:
        """Drop the tenant's items and those in `also`, and return their keys. None stands for all.

        Call this on the thread that processes items.
        """
        dropped = set(also)
        with self._lock:
            for name in [name for name in self._ids if name[0] == tenant]:
                del self._ids[name]
            for cache, owners in zip(self._caches, self._owners, strict=True):
                # An item has no owner if its request failed while it was being processed.
                keys = [
                    key
                    for key in media_caches.cached_keys(cache)
                    if tenant is None or owners.has(tenant, key) or key not in owners or key in also
                ]
                media_caches.drop_from_processor_cache(cache, keys)
                owners.remove(keys)
                dropped.update(keys)
        return None if tenant is None else list(dropped)

    def keys_needed_by_others(self, tenant: Tenant | None) -> list[str]:
        """Return the keys without which a request that is on its way to the engine would fail."""
        unsent = self._unsent.copy().values()
        return list({key for owner, keys in unsent if owner != tenant for key in keys})


_MEDIA: Attachment[Media] = Attachment("media")
_CREATION = Lock()


def media_of(renderer: object) -> Media:
    with _CREATION:
        if not _MEDIA.is_set(renderer):
            _MEDIA.set(renderer, Media(renderer))
    return _MEDIA.get(renderer)


def keep_media_apart() -> None:
    when_imported("vllm.renderers.base", _patch_renderer)
    # Before 0.29, an engine that is given a raw prompt does not pass it through the renderer.
    with suppress(MissingHookError):
        when_imported("vllm.inputs.preprocess", _patch_preprocessor)
    when_imported("vllm.v1.engine.input_processor", encoder_names.patch_input_processor)
    entry_points.patch_class(entry_points.TOKENS, _patch_tokens_route)


def _patch_renderer(module: ModuleType) -> None:
    renderer_class = require(module, "BaseRenderer")
    wrap_method(renderer_class, "_process_tokens", _attach_tenant)
    wrap_method(renderer_class, "_process_tokens_async", _attach_tenant)
    wrap_method(renderer_class, "_process_multimodal", _process_then_note)
    wrap_method(renderer_class, "_process_mm_uuids", _replace_ids)


def _patch_preprocessor(module: ModuleType) -> None:
    for method in ("_process_tokens", "_process_text"):
        wrap_method(require(module, "InputPreprocessor"), method, _attach_tenant)


def _patch_tokens_route(route_class: type) -> None:
    wrap_method(route_class, "serve_tokens", _replace_hashes_of_features)


def _attach_tenant(
    original: Callable[..., object],
    owner: object,
    prompt: Mapping[str, Any],
    *args: object,
    **kwargs: object,
) -> object:
    if (items := prompt.get("multi_modal_data")) and (salt := prompt.get("cache_salt")):
        salted = _SaltedItems(items)
        salted.tenant = tenant_of(salt)
        prompt = {**prompt, "multi_modal_data": salted}
    return original(owner, prompt, *args, **kwargs)


def _tenant_of_items(mm_data: _Items) -> Tenant:
    return mm_data.tenant if isinstance(mm_data, _SaltedItems) else NO_TENANT


def _process_then_note(
    original: Callable[..., Mapping[str, Any]],
    renderer: object,
    prompt: object,
    mm_data: _Items,
    mm_uuids: _Items | None,
    *args: object,
    **kwargs: object,
) -> Mapping[str, Any]:
    inputs = original(renderer, prompt, mm_data, mm_uuids, *args, **kwargs)
    media = media_of(renderer)
    media.note_processed(_tenant_of_items(mm_data), inputs)
    for modality, hashes in inputs["mm_hashes"].items():
        is_reference = media_caches.has_only_shapes(renderer, modality, mm_data.get(modality))
        if is_reference or media.is_in_pair:
            given = (mm_uuids or {}).get(modality) or ()
            ids = [given] if isinstance(given, str) else given
            inputs["mm_hashes"][modality] = encoder_names.label_hashes(hashes, ids, is_reference)
    return inputs


def _replace_ids(
    original: Callable[..., Mapping[str, Sequence[str | None]]],
    renderer: object,
    mm_data: _Items,
    parsed: _Items,
    given: Mapping[str, Sequence[str | None]],
    *args: object,
) -> Mapping[str, Sequence[str | None]]:
    """vLLM first checks the ids. If nothing is cached, it also makes up ids from a counter."""
    ids = dict(original(renderer, mm_data, parsed, given, *args))
    media, tenant = media_of(renderer), _tenant_of_items(mm_data)
    # Before 0.36, it does so even with an encoder-cache connector, whose store other servers share.
    if media.has_encoder_store:
        ids = dict(given)
    for modality in parsed.keys() & given.keys():
        items = parsed[modality]
        is_reference = media_caches.has_only_shapes(renderer, modality, mm_data.get(modality))
        ids[modality] = [
            media.key_for(tenant, modality, one, _contents(items, index))
            if one is not None
            and one in given[modality]
            and not (is_reference and media.may_keep_id_of_reference(one))
            else one
            for index, one in enumerate(ids[modality])
        ]
    return ids


def _contents(items: Any, index: int) -> object:  # noqa: ANN401
    return None if items.get(index) is None else items.get_item_for_hash(index)


def _replace_hashes_of_features(
    original: Callable[..., object], route: object, request: object, *args: object, **kwargs: object
) -> object:
    features, salt = require(request, "features"), require(request, "cache_salt")
    if features and salt:
        media = media_of(require(route, "renderer"))
        features.mm_hashes = {
            modality: [media.key_for_features(tenant_of(salt), one) for one in hashes]
            for modality, hashes in features.mm_hashes.items()
        }
    return original(route, request, *args, **kwargs)


def _digest(**parts: object) -> str:
    from vllm.multimodal.hasher import MultiModalHasher

    digest = hashlib.sha256()
    for name, part in parts.items():
        chunks: Iterable[bytes] = MultiModalHasher.iter_item_to_bytes(name, part)
        for chunk in chunks:
            digest.update(len(chunk).to_bytes(8, "big"))
            digest.update(chunk)
    return _KEY_PREFIX + digest.hexdigest()
