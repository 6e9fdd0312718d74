"""How a KV connector's transfers relate to a clear. `docs/development.md` has the evidence."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto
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
    UNKNOWN = auto()
    """It counts as unordered, unless the user vouches for the connector."""


class Stores(Enum):
    """What keeps a block's bytes in place while a store still has to read them."""

    HOLD_BLOCKS = auto()
    """The block keeps a reference, or the store ends within its step."""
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


class Reset(Enum):
    """What a connector's `reset_cache` really does. That it returns True proves nothing."""

    KEEPS = auto()
    """It keeps its store or a part of it, or nobody has read what it does."""
    EMPTIES = auto()
    """When it has returned True, nothing from before can be loaded."""
    LEAVES_FILES = auto()
    """The same, once kvscrub has deleted the files of vLLM's file tier."""
    LEAVES_LOCAL_LMCACHE = auto()
    """It does nothing, and the workers empty the store through LMCache's own calls."""


class Omits(Flag):
    """What a request can carry, and a connector's key can leave out."""

    SALT = auto()
    ADAPTER = auto()
    EMBEDDINGS = auto()
    MEDIA = auto()


class Label(Enum):
    """How the weights can be made a part of a connector's key."""

    LMCACHE_TAG = auto()
    """The tag can cover the salt and the adapter too."""
    SALT = auto()
    TOKENS = auto()
    """It only hashes the tokens, so it can be shown others."""


@dataclass(frozen=True)
class OwnKey:
    """The key of a store that does not go by vLLM's block hashes."""

    omits: Omits
    label: Label
    is_awaited: bool = False
    """Whether a peer waits for each request's KV, so that none may be kept from the connector."""
    goes_by_digests: bool = False
    """Whether its label is the weights' digests in place of the request's key.

    Two engines with the same weights agree on those, whatever each has started from. They leave out
    the settings and what cannot be read, so they do not suit a store that outlives the engine.
    """
    is_sender: bool = False
    """Whether it is the prefill side of a pair, and so loads only what it has stored itself."""


Lease: TypeAlias = Callable[[object, str], float]
"""Takes the scheduler's connector and the id of a request that has just finished, and returns the
seconds for which the connector is sure to keep that request's blocks for a peer."""


@dataclass(frozen=True)
class Transfers:
    """What is known about one connector. The defaults describe an unknown one."""

    loads: Loads = Loads.UNKNOWN
    stores: Stores = Stores.UNKNOWN
    keeps_cache: bool = True
    """Whether it has a cache of its own, from which it can serve KV after a reset."""
    reset: Reset = Reset.KEEPS
    has_host_pool: bool = False
    """Whether it keeps its copies in one of vLLM's two pools, which kvscrub can erase."""
    outlives_engine: bool = True
    """Whether that cache can have what another engine, or an earlier run, has stored."""
    own_key: OwnKey | None = None
    lease: Lease | None = None
    """Set if it frees blocks after a timeout, and a late peer can still read them unawares."""
    always_loads_state: bool = False
    """Whether a hybrid model's request gets its recurrent state from it, whatever its local hit."""
    returns_exact_bytes: bool = False
    """Whether a load gives back, bit for bit, a copy that this engine has stored.

    If not, a load that differs may be another engine's sound copy, so only a mix-up is damage.
    """
    changes_bytes: bool = False
    """Whether it compresses or blends on purpose, so that its loads cannot be compared at all."""
    loads_over_hits: bool = True
    """Whether a load may also write to the blocks that its request has from the prefix cache."""
    forbids_nan_handling: str | None = None
    """Why `KVSCRUB_ON_NAN` cannot work with it, worded to follow the connector's name."""
    forbids_clearing: str | None = None
    """Why kvscrub must be disabled with it, worded to follow the connector's name."""
    allows_reset: bool = True
    """False if kvscrub cannot tell when it is using the cache, even in a paused engine."""
    missing_name: str | None = None
    """A private name that its row needs, and that this release does not have."""


ConnectorTable: TypeAlias = Mapping[str, Transfers | Callable[[object], Transfers]]
"""By dotted class name. A function takes the scheduler's connector, whose settings decide."""

UNKNOWN = Transfers()
UNORDERED = Transfers(Loads.UNORDERED)
ORDERED = Transfers(Loads.ORDERED, Stores.HOLD_BLOCKS, keeps_cache=False)
ORDERED_WITH_CACHE = Transfers(Loads.ORDERED, Stores.HOLD_BLOCKS)
SIMPLE_OFFLOADING = replace(
    ORDERED_WITH_CACHE,
    reset=Reset.EMPTIES,
    has_host_pool=True,
    returns_exact_bytes=True,
    loads_over_hits=False,
    outlives_engine=False,
)
OFFLOADING = replace(SIMPLE_OFFLOADING, stores=Stores.LIKE_OFFLOADING)
PULLED = replace(ORDERED, loads_over_hits=False)
"""The consumer reads the producer's blocks, into those of its own that have no hash."""
STORES_FREED_BLOCKS = Transfers(
    forbids_clearing="can store blocks that are already free, and nothing waits for that"
)
USES_FREED_BLOCKS = Transfers(forbids_clearing="keeps live data outside the blocks of requests")


def pushed_by_producer(connector: object) -> Transfers:
    """Describe a pair whose producer writes to the consumer's blocks, and does not hold its own."""
    if require(connector, "_kv_transfer_config.is_kv_producer"):
        return Transfers(keeps_cache=False, forbids_clearing=STORES_FREED_BLOCKS.forbids_clearing)
    return Transfers(Loads.UNORDERED, Stores.HOLD_BLOCKS, keeps_cache=False)
