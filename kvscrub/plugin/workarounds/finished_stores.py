"""Stops an `OffloadingConnector` from storing tokens that a finished request never computed.

From 0.26, it stores a request's last blocks in the step after the request has finished, and takes
all of its tokens for computed. After an abort during a prefill, 0.26 then stops the engine. After
an error, or for the last sampled token, the store gets a block that no step has filled.

This can go when 0.35 is the oldest supported release.
"""

from collections.abc import Callable

from kvscrub.plugin.compat.connector_internals import limit_offloading
from kvscrub.plugin.compat.preemption import was_cut_short
from kvscrub.plugin.compat.protocols import KVConnector, Request


def store_only_computed_tokens(
    connector: KVConnector,
    request_finished: Callable[..., object],
    request: Request,
    *args: object,
    **kwargs: object,
) -> object:
    computed = max(request.num_prompt_tokens, request.num_tokens - 1)
    limit_offloading(connector, request.request_id, 0 if was_cut_short(request) else computed)
    return request_finished(request, *args, **kwargs)
