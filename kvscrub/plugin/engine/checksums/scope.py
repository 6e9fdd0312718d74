"""Decides at start-up which blocks are read and when, for all ranks at once."""

from enum import Enum
from itertools import chain
from math import inf
from typing import NamedTuple, TypeVar

from kvscrub.plugin.compat.cache_rewriters import reasons_bytes_may_change
from kvscrub.plugin.compat.engine import can_queue_calls
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.checksums.loads import describe_loads
from kvscrub.plugin.engine.support import cannot_work
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.checksums import Coverage
from kvscrub.plugin.messages.ranks import gather, ranks_in_step
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.settings import SCRUB_PERIOD, VERIFY, OnNan, Settings

T = TypeVar("T")

_OWN_CLOCKS = "under external_launcher, each rank would choose blocks by its own clock"


class Verify(Enum):
    """How much is compared with checksums. The values are those of `verify` in status."""

    ON = "on"
    BACKGROUND = "background"
    OFF = "off"


class Scope(NamedTuple):
    """What the checks of one engine cover. It is the same on all ranks."""

    verify: Verify
    groups: set[int]
    """The cache groups that have checksums."""
    searched_groups: set[int]
    """The cache groups that are searched for NaN after a step."""
    scrub_seconds: float | None
    """As in `Settings`."""
    handles_nans: bool
    skips_some_clears: bool
    """Whether a block that is not full can have an earlier request's bytes, which look like NaN."""


def settle_scope(
    engine: EngineCore, settings: Settings, limits: list[str], plan: ConnectorPlan
) -> tuple[Scope, list[Coverage], str]:
    """Return the scope, this engine's workers, and words to follow "Checksums are".

    If the user has set a value that cannot work, this stops start-up.
    """
    handles_nans = settings.on_nan is not OnNan.OFF
    is_wanted = not limits and (handles_nans or settings.verify is not False)
    workers = call_workers(engine, worker_calls.prepare_reads) if is_wanted else []

    def of_all_ranks(own: list[T]) -> list[T]:
        return list(dict.fromkeys(chain(*gather(engine.vllm_config, "start", own))))

    covered = [item for worker in workers for item in worker.groups.items()]
    groups = set(of_all_ranks([group for group, its in covered if its.has_checksums]))
    searched = set(of_all_ranks([group for group, its in covered if its.is_searched]))
    is_quick = all(of_all_ranks([worker.is_quick for worker in workers if worker.groups]))
    faults = of_all_ranks([worker.fault for worker in workers if worker.fault])

    reasons = limits or faults or _obstacles(engine, plan, groups)
    verify, scrub_seconds, description = _choose(engine, settings, reasons, is_quick)
    if verify is not Verify.OFF:
        layers = " and ".join(dict.fromkeys(worker.description for worker in workers))
        description = f"{description}; they cover {layers}"
    if verify is Verify.ON:
        description = "; ".join([description, *describe_loads(plan)])
    searches_steps = handles_nans and not faults and (is_quick or verify is Verify.ON)
    scope = Scope(
        verify,
        set() if verify is Verify.OFF else groups,
        searched if searches_steps else set(),
        scrub_seconds,
        handles_nans,
        plan.skips_some_clears,
    )
    return scope, workers, description


def _obstacles(engine: EngineCore, plan: ConnectorPlan, groups: set[int]) -> list[str]:
    # A corrupt block is repaired as a NaN is.
    reasons = plan.reasons_nans_cannot_be_handled() + reasons_bytes_may_change(engine)
    if not can_queue_calls(engine.model_executor):
        reasons.append("this executor cannot queue a call between two steps")
    if not groups:
        reasons.append("no layer of this model has a cache whose bytes are known to stay constant")
    return reasons


def _choose(
    engine: EngineCore, settings: Settings, reasons: list[str], is_quick: bool
) -> tuple[Verify, float | None, str]:
    if settings.verify is False:
        return Verify.OFF, inf, f"off, because {VERIFY} is off"
    scrub_seconds, has_own_clock = settings.scrub_seconds, bool(ranks_in_step(engine.vllm_config))
    if settings.verify and reasons:
        raise cannot_work(f"{VERIFY}=on", reasons)
    if scrub_seconds not in (None, inf) and (reasons or has_own_clock):
        raise cannot_work(SCRUB_PERIOD, reasons or [_OWN_CLOCKS])
    if reasons:
        return Verify.OFF, inf, f"off, because {'; '.join(reasons)}"

    no_background = f"{SCRUB_PERIOD} is off" if scrub_seconds == inf else None
    if has_own_clock:
        no_background = _OWN_CLOCKS
    if is_quick or settings.verify:
        if no_background:
            return Verify.ON, inf, f"on, with no background check, because {no_background}"
        return Verify.ON, scrub_seconds, "on"
    is_slow = f"this back end is too slow to check hits, loads and finishes unless {VERIFY} is on"
    if no_background:
        return Verify.OFF, inf, f"off, because {is_slow}, and {no_background}"
    return Verify.BACKGROUND, scrub_seconds, f"checked in the background alone, because {is_slow}"
