"""Agreement between the ranks of one model under `external_launcher`.

There each rank runs an engine and a scheduler of its own. They stay in step only while all make
the same changes, so whatever depends on one rank's cache or caller must be shared first.
"""

import json
import time
from collections.abc import Sequence
from typing import TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.log import logger

T = TypeVar("T")

SECONDS_TO_WAIT = 300
"""Less than NCCL's ten minutes, after which it ends the ranks that wait in a step for this one."""
_SECONDS_TO_WARN = 10
_SECONDS_BETWEEN_LOOKS = 0.002
_ALL_CAME, _GIVEN_UP = "all came", "given up"


def is_launched_externally(config: VllmConfig) -> bool:
    return config.parallel_config.distributed_executor_backend == "external_launcher"


def is_one_of_launched_replicas(config: VllmConfig) -> bool:
    return is_launched_externally(config) and config.parallel_config.data_parallel_size > 1


def ranks_in_step(config: VllmConfig) -> Sequence[int]:
    """Return the ranks whose schedulers must match this one's, itself included, or none."""
    parallel = config.parallel_config
    # Data-parallel ranks serve other requests, and so do further copies of the model.
    size = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    size *= parallel.prefill_context_parallel_size
    if not is_launched_externally(config) or size == 1:
        return ()
    first = dist.get_rank() // size * size
    return range(first, first + size)


def refusal_of_any_rank(config: VllmConfig, action: str, refusal: str | None) -> str | None:
    """Share this rank's refusal, and return that of any rank, or None if all can go on.

    A rank that came for another action counts as a refusal. Raises as `gather` does.
    """
    for its_action, its_refusal in gather(config, action, [action, refusal]):
        if its_action != action:
            return f"another rank is about to {its_action}; every rank must make the same call"
        refusal = refusal or its_refusal
    return refusal


def gather(config: VllmConfig, action: str, value: T) -> list[T]:
    """Wait for every rank in step, and return their values as they come back from JSON.

    With no other ranks, return `[value]` at once. Raise if one does not come in `SECONDS_TO_WAIT`.
    This uses torch's store, because a collective that times out leaves its group unusable.
    """
    if not (ranks := ranks_in_step(config)):
        return [value]
    store = PrefixStore(f"kvscrub/{ranks}", dist.distributed_c10d._get_default_store())
    # The store counts the rounds, so that a call which only one rank made does not shift the rest.
    number = store.compare_set("round", "", "0").decode()
    keys = {rank: f"{number}/{rank}" for rank in ranks}
    missing = list(ranks)
    try:
        store.set(keys[dist.get_rank()], json.dumps(value))
        missing = _wait_for(store, keys, action)
    finally:
        # The first rank to get here decides for all, so none goes on after another has given up.
        outcome = store.compare_set(number, "", _GIVEN_UP if missing else _ALL_CAME).decode()
        store.compare_set("round", number, str(int(number) + 1))
    if outcome != _ALL_CAME:
        raise InvalidValueError(
            f"kvscrub cannot {action}: under external_launcher, ranks {ranks[0]} to {ranks[-1]} "
            f"must all make this call within {SECONDS_TO_WAIT} s"
        )
    return [json.loads(store.get(key)) for key in keys.values()]


def union_over_ranks(config: VllmConfig, own: set[T]) -> set[T]:
    """Return the union of every rank's set, or `own` if no other rank is in step.

    This is for a step, which all ranks take. `gather` is too slow there, and leaves keys behind.
    """
    if not ranks_in_step(config):
        return own
    from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        if group.world_size > 1:
            parts = [own] * group.world_size
            dist.all_gather_object(parts, own, group.cpu_group)
            own = own.union(*parts)
    return own


def _wait_for(store: Store, keys: dict[int, str], action: str) -> list[int]:
    """Return the ranks that have not set their keys in time."""
    start, has_warned, missing = time.monotonic(), False, list(keys)
    while missing := [rank for rank in missing if not store.check([keys[rank]])]:
        waited = time.monotonic() - start
        if waited > SECONDS_TO_WAIT:
            break
        if waited > _SECONDS_TO_WARN and not has_warned:
            has_warned = True
            logger.warning("kvscrub is waiting for ranks %s to %s too.", missing, action)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return missing
