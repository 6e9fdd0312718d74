"""The calls with which a KV connector is given the blocks for a load."""

from collections.abc import Callable

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.protocols import KVCacheBlocks, KVConnector, Request
from kvscrub.plugin.patching import call_before


def call_before_load(
    connector: KVConnector, callback: Callable[[Request, KVCacheBlocks, int | None], None]
) -> None:
    """Call `callback(request, blocks, end)` before the connector is asked to load into `blocks`.

    From 0.36, a `MultiConnector` can ask a member for a range of tokens through a second method.
    `end` is then the position after the last token that it may write. Otherwise `end` is None, and
    the connector loads at most the tokens that it matched.
    """

    def on_tokens(request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if num_external_tokens:
            callback(request, blocks, None)

    def on_range(request: Request, blocks: KVCacheBlocks, load_range: object) -> None:
        # A member can also be given a sliding window, which ends where the whole prefix does.
        window_end = require(load_range, "window_end_token") or 0
        callback(request, blocks, max(require(load_range, "end_token"), window_end))

    call_before(connector, "update_state_after_alloc", on_tokens)
    if connector_probes.RANGE_LOAD.exists_on(connector):
        call_before(connector, connector_probes.RANGE_LOAD.name, on_range)
