"""The `cache_salt` that a client sent, which vLLM can rewrite before the scheduler sees it."""

import re

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import Request

_PREFIX_LM_SALT = re.compile(r"prefix-lm:[0-9a-f]{64}(?::|\Z)")


def client_salt(request: Request, config: VllmConfig) -> str | None:
    """Undo vLLM's rewrites, the last one first.

    Each is undone only where vLLM makes it, because a client's own salt can have the same form.
    """
    if not request.cache_salt:
        return None
    salt, params = str(request.cache_salt), request.sampling_params
    if params is None:
        return salt
    if stores_auxiliary_outputs(config) and probes.OBJECT_KEY_PREFIX.read(_auxiliary(config)):
        from vllm.distributed.aux_output_connector.object_store import client_cache_salt

        salt = client_cache_salt(salt) or ""
    # The decisions API puts a digest of the prompt's bidirectional prefix in front of the salt.
    is_prefix_lm = "prefix_lm_len" in (require(params, "extra_args") or ())
    if is_prefix_lm and (digest := _PREFIX_LM_SALT.match(salt)):
        salt = salt[digest.end() :]
    return salt or None


def stores_auxiliary_outputs(config: VllmConfig) -> bool:
    """Whether the engine keeps what it records for each token, such as its routed experts."""
    if (auxiliary := _auxiliary(config)) is None:
        return bool(probes.RETURNS_ROUTED_EXPERTS.read(config.model_config))
    return bool(require(auxiliary, "enabled"))


def _auxiliary(config: VllmConfig) -> object:
    return probes.AUXILIARY_OUTPUTS.read(config)
