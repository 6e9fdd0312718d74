"""Finds the drafter's cache groups by the prefix of its layers' names.

A drafter's group gives up the last block of each prefix hit. When vLLM cannot identify such a
group, it treats every group that way, the recurrent ones too.

This can go when 0.33, whose runner marks the drafter's layers, is the oldest supported release.
"""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Protocol

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import KVCacheGroup, KVCacheSpec, VllmConfig
from kvscrub.integration.selection import integration_for
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.views import spec_of
from kvscrub.plugin.log import logger
from kvscrub.plugin.patching import Attachment, replaced, wrap
from kvscrub.plugin.settings import DraftGroups, Mode, Settings


class _Group(KVCacheGroup, Protocol):
    is_eagle_group: bool


_FLAGGED_BY_KVSCRUB: Attachment[bool] = Attachment("flagged")

# vLLM groups the layers several times in one start-up.
_log_once = functools.cache(logger.log)


def patch_planner(planner: ModuleType) -> None:
    if probes.GROUP_LAYERS.exists_on(planner):
        wrap(planner, probes.GROUP_LAYERS.name, functools.partial(_group_then_flag, planner))
        wrap(planner, "_project_kv_cache_groups_to_worker", _project_with_flags)


def _group_then_flag(
    planner: ModuleType,
    group_layers: Callable[[VllmConfig, Mapping[str, KVCacheSpec]], list[_Group]],
    vllm_config: VllmConfig,
    kv_cache_spec: Mapping[str, KVCacheSpec],
) -> list[_Group]:
    """Let vLLM group the layers, then flag the drafter's groups if vLLM has flagged none."""
    settings = Settings.from_environment()
    if settings.mode is Mode.OFF or settings.draft_groups is DraftGroups.OFF:
        return group_layers(vllm_config, kv_cache_spec)

    # Suppress vLLM's warning that it found no drafter, and repeat it below if it still applies.
    vllms_warning = probes.WARN_OF_UNKNOWN_DRAFTER.read(planner)
    with replaced(planner, probes.WARN_OF_UNKNOWN_DRAFTER.name, lambda *args: None):
        groups = group_layers(vllm_config, kv_cache_spec)
    if not _drops_last_block(vllm_config) or any(group.is_eagle_group for group in groups):
        return groups

    drafter = _find_drafter_layers(kv_cache_spec)
    is_forced = settings.draft_groups is DraftGroups.ON
    if drafter and (is_forced or _flags_improve_hits(vllm_config, groups, drafter)):
        flagged = [at for at, group in enumerate(groups) if drafter.intersection(group.layer_names)]
        for at in flagged:
            groups[at].is_eagle_group = True
            _FLAGGED_BY_KVSCRUB.set(groups[at], True)
        _log_once(logging.INFO, f"kvscrub: the drafter's cache groups are {flagged}.")
    elif drafter and vllms_warning is not None:
        vllms_warning(vllm_config, groups)
    elif not drafter and any(map(_is_mamba, kv_cache_spec.values())):
        _log_once(
            logging.WARNING,
            "kvscrub cannot tell which cache groups are the drafter's, so vLLM takes all of "
            "them, the Mamba groups too. That can cost prefix hits.",
        )
    return groups


def _project_with_flags(
    project: Callable[..., list[_Group]], groups: list[_Group], *args: object
) -> list[_Group]:
    """Keep kvscrub's flags on the groups of every pipeline stage.

    vLLM drops a flag on a stage that has none of the group's layers, and the scheduler reads only
    the first stage's groups.
    """
    projected = project(groups, *args)
    for group, of_worker in zip(groups, projected, strict=True):
        require(of_worker, "is_eagle_group")
        of_worker.is_eagle_group |= _FLAGGED_BY_KVSCRUB.is_set(group)
    return projected


def _drops_last_block(vllm_config: VllmConfig) -> bool:
    """Whether a drafter's group gives up a hit's last block. From 0.30 that can be turned off."""
    speculation = vllm_config.speculative_config
    if speculation is None:
        return False
    drops = probes.USE_EAGLE_BLOCK_DROP.read(speculation) or require(speculation, "use_eagle")
    return bool(drops())


def _find_drafter_layers(specs: Mapping[str, KVCacheSpec]) -> set[str]:
    """Return the layers that share the last layer's prefix, if the first layer has another.

    The target's layers are registered first and the drafter's last. Some runners then move the
    recurrent layers to the end, so the last attention layer is tried too.
    """
    names = list(specs)
    attention = [name for name in names if not _is_mamba(specs[name])]
    for prefix in map(_prefix, names[-1:] + attention[-1:]):
        if prefix != _prefix(names[0]):
            return {name for name in names if _prefix(name) == prefix}
    return set()


def _prefix(layer_name: str) -> str:
    return layer_name.partition(".")[0]


def _flags_improve_hits(
    vllm_config: VllmConfig, groups: Sequence[_Group], drafter: set[str]
) -> bool:
    """True for the kind of hybrid in which the flags were measured to help.

    In the others they lose hits or change nothing. Connectors read the flags too, and that is
    untested.
    """
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    specs = {name: spec_of(group, name) for group in groups for name in group.layer_names}
    attention = {name: spec for name, spec in specs.items() if not _is_mamba(spec)}
    if (
        len(attention) == len(specs)
        or not all(isinstance(spec, FullAttentionSpec) for spec in attention.values())
        or integration_for(vllm_config.device_config.device_type).has_own_prefix_lookup
        or vllm_config.kv_transfer_config is not None
    ):
        return False
    # Without flags, the target's group with the larger blocks gives up one of those large blocks.
    of_target = {spec.block_size for name, spec in attention.items() if name not in drafter}
    return len(of_target) > 1 and {specs[name].block_size for name in drafter} == {min(of_target)}


def _is_mamba(spec: KVCacheSpec) -> bool:
    from vllm.v1.kv_cache_interface import MambaSpec

    return isinstance(spec, MambaSpec)
