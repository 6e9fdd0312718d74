"""How a KV connector's transfers relate to a clear. `docs/connectors.md` has the evidence."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from kvscrub.integration.attributes import require


class Loads(Enum):
    """When a load can first write to a worker's blocks."""

    ORDERED = auto()
    """Not before that worker's `start_load_kv`."""
    ORDERED_WITH_ONE_RANK = auto()
    """Not before some worker's `start_load_kv`, which can start a load into every rank."""
    UNORDERED = auto()
    """As soon as the scheduler has allocated the blocks."""


class Stores(Enum):
    """What keeps a block's bytes in place while a store still has to read them."""

    HOLD_BLOCKS = auto()
    """The block keeps a reference, or the store ends within its step."""
    LIKE_NIXL = auto()
    """The block keeps a reference until the peer has read it, or its lease has run out."""
    LIKE_OFFLOADING = auto()
    """`handle_preemptions` waits for the stores from the blocks that it was told are reused."""
    LIKE_LMCACHE_MP = auto()
    """`handle_preemptions` waits for all stores, in a step whose metadata asks for that."""
    FLUSHED_ON_REUSE = auto()
    """The store has ended by the time `handle_preemptions` returns in a step that reuses it."""
    NEVER_FLUSHED = auto()
    """Nothing waits for a store from a block that an unfinished request releases."""
    UNKNOWN = auto()
    """It counts as flushed on reuse if the connector has its own `handle_preemptions`."""


@dataclass(frozen=True)
class Transfers:
    """What is known about one connector. The defaults describe an unknown one."""

    loads: Loads = Loads.UNORDERED
    stores: Stores = Stores.UNKNOWN
    keeps_cache: bool = True
    """Whether it has a cache of its own, from which it can serve KV after a reset."""
    loads_unasked: bool = False
    """Whether it loads the tokens that it offered even if the scheduler takes none of them."""
    forbids_clearing: str | None = None
    """Why kvscrub must be disabled beside it, worded to follow the connector's name."""


ConnectorTable: TypeAlias = Mapping[str, Transfers | Callable[[object], Transfers]]
"""By dotted class name. A function takes the scheduler's connector, whose settings decide."""

UNKNOWN = Transfers()
ORDERED = Transfers(Loads.ORDERED, Stores.HOLD_BLOCKS, keeps_cache=False)
ORDERED_WITH_CACHE = Transfers(Loads.ORDERED, Stores.HOLD_BLOCKS)
OFFLOADING = Transfers(Loads.ORDERED, Stores.LIKE_OFFLOADING)
STORES_FREED_BLOCKS = Transfers(
    forbids_clearing="can store blocks that are already free, and nothing waits for that"
)
USES_FREED_BLOCKS = Transfers(forbids_clearing="keeps live data outside the blocks of requests")


def pushed_by_producer(connector: object) -> Transfers:
    """Describe a pair whose producer writes to the consumer's blocks, and does not hold its own."""
    if require(connector, "_kv_transfer_config.is_kv_producer"):
        return Transfers(keeps_cache=False, forbids_clearing=STORES_FREED_BLOCKS.forbids_clearing)
    return Transfers(Loads.UNORDERED, Stores.HOLD_BLOCKS, keeps_cache=False)
