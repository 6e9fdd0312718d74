"""The `cache_salt` that a client sent, which vLLM can rewrite before the scheduler sees it."""

import json
import re
from contextlib import suppress

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import Request

_PREFIX_LM_SALT = re.compile(r"prefix-lm:[0-9a-f]{64}(?::|\Z)")


def client_salt(request: Request, config: VllmConfig) -> object:
    """Undo vLLM's rewrites, the last one first.

    Each is undone only where vLLM makes it, because a client's own salt can have the same form.
    """
    salt: object = request.cache_salt
    params = request.sampling_params
    if params is None or not isinstance(salt, str):
        return salt
    if stores_auxiliary_outputs(config) and probes.OBJECT_KEY_PREFIX.read(_auxiliary(config)):
        salt = _without_key_prefix(salt)
    # The decisions API puts a digest of the prompt's bidirectional prefix in front of the salt.
    is_prefix_lm = "prefix_lm_len" in (require(params, "extra_args") or ())
    if is_prefix_lm and isinstance(salt, str) and (digest := _PREFIX_LM_SALT.match(salt)):
        salt = salt[digest.end() :]
    return salt


def _without_key_prefix(salt: str) -> object:
    """vLLM's own `client_cache_salt` does not give back a salt that is not a string."""
    from vllm.distributed.aux_output_connector import object_store

    marker: str = require(object_store, "_SALT_MARKER")
    if salt.startswith(marker):
        with suppress(TypeError, ValueError):
            _, client = json.loads(salt.removeprefix(marker))
            return client
    return salt


def stores_auxiliary_outputs(config: VllmConfig) -> bool:
    """Whether the engine keeps what it records for each token, such as its routed experts."""
    if (auxiliary := _auxiliary(config)) is None:
        return bool(probes.RETURNS_ROUTED_EXPERTS.read(config.model_config))
    return bool(require(auxiliary, "enabled"))


def _auxiliary(config: VllmConfig) -> object:
    return probes.AUXILIARY_OUTPUTS.read(config)
