"""Gives a request's items the names under which an `ec_producer` has published their outputs.

An encoder names an output after the item's contents and its own weights, and returns that name in
`ec_transfer_params`. A proxy passes those on, often with only a *reference* in place of the item:
its id and its shape. So the name also has a label, a digest of the id, by which it can be found:

    <hash of the contents>~<label>-<weights>

The engine adds the last part, in `engine/keys/encoder.py`.
"""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from types import ModuleType
from typing import Any, NamedTuple

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import media_caches
from kvscrub.plugin.patching import Attachment, wrap_method

_MOST_ITEMS = 65_536
_WEIGHTS = re.compile(r"-[0-9a-f]{32}\Z")


class _Id(NamedTuple):
    label: str
    is_reference: bool


_IDS: Attachment[OrderedDict[str, _Id]] = Attachment("ids_of_items")
"""Kept on a renderer, by the items' hashes. vLLM passes no id on to its input processor."""
_LOCK = Lock()


def note_ids(
    renderer: object, modality: str, items: object, ids: Sequence[str | None], hashes: Sequence[str]
) -> None:
    """Call this with the client's ids for a prompt's items, once vLLM has hashed those."""
    is_reference = media_caches.has_only_shapes(renderer, modality, items)
    if not (is_reference or media_caches.is_in_encoder_pair(require(renderer, "config"))):
        return
    with _LOCK:
        _IDS.set(renderer, known := _IDS.get_or(renderer, OrderedDict()))
        for client_id, mm_hash in zip(ids, hashes, strict=False):
            if client_id is not None:
                digest = hashlib.sha256(client_id.encode(errors="backslashreplace")).hexdigest()
                known[mm_hash] = _Id(f"~{digest[:32]}", is_reference)
                known.move_to_end(mm_hash)
        while len(known) > _MOST_ITEMS:
            known.popitem(last=False)


def patch_input_processor(module: ModuleType) -> None:
    wrap_method(require(module, "InputProcessor"), "process_inputs", _process_then_rename)


def _process_then_rename(
    original: Callable[..., Any], processor: object, *args: object, **kwargs: object
) -> object:
    """Only an item's identifier changes, because its hash is the key of the processor's cache."""
    request = original(processor, *args, **kwargs)
    if not request.mm_features:
        return request
    config = require(processor, "vllm_config")
    role = media_caches.encoder_role(config)
    # A decode server's blocks come from the encoder's outputs too.
    is_downstream = role == "ec_consumer" or (role is None and config.kv_transfer_config)
    published = media_caches.names_from_encoder(request) if is_downstream else []
    ids: Mapping[str, _Id] = _IDS.get_or(require(processor, "renderer"), OrderedDict())
    for item in request.mm_features:
        its_id = ids.get(item.mm_hash)
        name = _published_name(item.identifier, its_id, published)
        if name is None and its_id and its_id.is_reference and role == "ec_consumer":
            raise _unknown_reference()
        item.identifier = name or item.identifier + (its_id.label if its_id else "")
    return request


def _published_name(identifier: str, its_id: _Id | None, published: list[str]) -> str | None:
    """A reference takes any name with its label. An item with contents may be encoded here, so it
    takes only a name for those contents. An encoder without kvscrub publishes the identifier."""
    label = its_id.label if its_id else ""
    # A proxy adds the encoder's names after any that the client has sent.
    for name in reversed(published):
        without_weights = _WEIGHTS.sub("", name)
        if name == identifier or without_weights == identifier + label:
            return name
        if its_id and its_id.is_reference and without_weights.endswith(label):
            return name
    return None


def _unknown_reference() -> Exception:
    """Before 0.35, the engine would stop at an item that it can neither load nor encode."""
    from vllm.exceptions import VLLMValidationError

    error: Exception = VLLMValidationError(
        "kvscrub cannot tell which of the encoder's outputs an item stands for, because it has "
        "only an id and a shape. Send the encoder's ec_transfer_params with it, or its contents."
    )
    return error
