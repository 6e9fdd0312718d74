"""How an API server tells the engine which id an image, a video or audio came with.

A proxy sends an item to an encoder (`ec_producer`), and then sends the server that reads the output
only a *reference*: the item's id and its shape. The encoder names the output after the contents, so
the reference cannot be looked up by that name. But both sides end the item's identifier with the
same label, which is a digest of the id, and the encoder returns its names in `ec_transfer_params`.
"""

import hashlib

_LABEL, _REFERENCE = "~id-", "~reference"


def label_for(client_id: str, is_reference: bool) -> str:
    digest = hashlib.sha256(client_id.encode(errors="backslashreplace")).hexdigest()
    return _LABEL + digest[:32] + _REFERENCE * is_reference


def split_reference(identifier: str) -> tuple[str, str | None]:
    """For a reference, return vLLM's own identifier and the label that the encoder's name has."""
    plain, found, digest = identifier.removesuffix(_REFERENCE).rpartition(_LABEL)
    is_reference = found and identifier.endswith(_REFERENCE)
    return (plain, _LABEL + digest) if is_reference else (identifier, None)
