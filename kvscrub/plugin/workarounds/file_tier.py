"""Lets an older file tier be reset, and have its files deleted.

On 0.23, `TieringOffloadingManager` has no `reset_cache`, so the connector confirms a reset that
keeps every block. From 0.24 to 0.27, the tier remembers that a file exists for as long as a request
lives. If the file is then deleted, the request tries to load it for ever.

This can go when 0.28 is the oldest supported release.
"""

import time
from collections.abc import Callable, Collection, Iterator

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.connector_pools import folder_of, secondary_tiers
from kvscrub.plugin.compat.protocols import KVConnector
from kvscrub.plugin.patching import Patch

_SECONDS_BETWEEN_LOOKS = 0.001


def patches_for(offloading: KVConnector) -> Iterator[Patch]:
    manager = require(offloading, "connector_scheduler.manager")
    tiers = list(filter(folder_of, secondary_tiers(offloading)))
    has_reset = "reset_cache" in vars(type(manager))
    if not has_reset and len(tiers) == len(secondary_tiers(offloading)):
        yield Patch(manager, "reset_cache", lambda original: _reset_primary_tier(manager))
    lookups = filter(None, map(connector_probes.TIER_LOOKUPS.read, tiers))
    if stubborn := [one for one in lookups if not connector_probes.MARK_MISS.exists_on(one)]:

        def complete_write(
            original: Callable[..., None], keys: Collection[bytes], context: object, success: bool
        ) -> None:
            for lookup in () if success else stubborn:
                for state in filter(None, map(require(lookup, "_lookup_state").get, keys)):
                    state.result = False
            original(keys, context, success)

        yield Patch(require(manager, "primary_tier"), "complete_write", complete_write)


def _reset_primary_tier(manager: object) -> None:
    """Do as 0.24 does: the tiers' threads must have left the pool before it is reused."""
    while require(manager, "_transfer_jobs"):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        require(manager, "_process_finished_jobs")()
    require(manager, "primary_tier.reset_cache")()
