"""Gives a request's items the names under which an `ec_producer` has published their outputs.

An encoder names an output after the item's contents and its own weights, and returns that name in
`ec_transfer_params`. A proxy passes those on, often with only a *reference* in place of the item:
its id and its shape. So the name also has a label, a digest of the id, by which it can be found:

    <hash of the contents>~<label>-<weights>

The engine adds the last part, in `engine/keys/encoder.py`.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from types import ModuleType
from typing import Any

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import media_caches
from kvscrub.plugin.patching import wrap_method

_WEIGHTS = re.compile(r"-[0-9a-f]{32}\Z")


class _LabelledHash(str):
    """An item's hash, which is all that vLLM passes on of its id."""

    label: str
    """It is empty for an item with no id."""
    is_reference: bool


def label_hashes(hashes: list[str], ids: Sequence[str | None], is_reference: bool) -> list[str]:
    """Return a prompt's hashes for one modality, with what the client has said of each item."""
    labelled: list[str] = []
    for mm_hash, client_id in zip_longest(hashes, ids[: len(hashes)]):
        labelled.append(one := _LabelledHash(mm_hash))
        digest = hashlib.sha256(str(client_id).encode(errors="backslashreplace")).hexdigest()
        one.label, one.is_reference = "" if client_id is None else f"~{digest[:32]}", is_reference
    return labelled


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
    for item in request.mm_features:
        label, is_reference = "", False
        if isinstance(item.mm_hash, _LabelledHash):
            label, is_reference = item.mm_hash.label, item.mm_hash.is_reference
            # vLLM can send the engine only a plain string.
            item.mm_hash, item.identifier = str(item.mm_hash), str(item.identifier)
        # A proxy adds the encoder's names after any that the client has sent.
        names = [one for one in published if _may_take(one, item.identifier, label, is_reference)]
        if is_reference and role == "ec_consumer" and not names:
            raise _unknown_reference()
        item.identifier = names[-1] if names else item.identifier + label
    return request


def _may_take(name: str, identifier: str, label: str, is_reference: bool) -> bool:
    """Whether an item may take a name that an encoder has published."""
    if name == identifier:  # The encoder has no kvscrub.
        return True
    without_weights = _WEIGHTS.sub("", name)
    if is_reference:
        return bool(label) and without_weights.endswith(label)
    # This item may be encoded here, so the name must be one for the same contents.
    return without_weights == identifier + label


def _unknown_reference() -> Exception:
    """Before 0.35, the engine would stop at an item that it can neither load nor encode."""
    from vllm.exceptions import VLLMValidationError

    error: Exception = VLLMValidationError(
        "kvscrub cannot tell which of the encoder's outputs an item stands for, because it has "
        "only an id and a shape. Send the encoder's ec_transfer_params with it, or its contents."
    )
    return error
