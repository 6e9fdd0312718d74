"""Finds the drafter's cache groups by the prefix of its layers' names.

A drafter's group gives up the last block of a prefix hit. When vLLM can identify no such group, it
takes them all, the recurrent ones too. From 0.33 the runner marks the drafter's layers itself.
"""

import functools
import logging
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from kvscrub.integration.vendor import integration_for
from kvscrub.plugin.patching import replaced, wrap
from kvscrub.plugin.releases.views import spec_of
from kvscrub.plugin.settings import DraftGroups, Mode, Settings

PLANNER = "vllm.v1.core.kv_cache_utils"

_VLLMS_WARNING = "_warn_if_unannotated_eagle_mamba"
_FLAGGED_HERE = "kvscrub_flagged"

# vLLM groups the layers several times in one start-up.
_log_once = functools.cache(logging.getLogger("vllm.kvscrub").log)


def patch(planner: ModuleType) -> None:
    if hasattr(planner, "get_kv_cache_groups"):
        wrap(planner, "get_kv_cache_groups", functools.partial(_group_and_flag, planner))
        wrap(planner, "_project_kv_cache_groups_to_worker", _keep_flags)


def _group_and_flag(
    planner: ModuleType,
    group_layers: Callable[..., list[Any]],
    vllm_config: Any,
    kv_cache_spec: Mapping[str, Any],
) -> list[Any]:
    settings = Settings.from_environment()
    if settings.mode is Mode.OFF or settings.draft_groups is DraftGroups.OFF:
        return group_layers(vllm_config, kv_cache_spec)

    # 0.30 to 0.32 warn before the rule has had its turn, and even with the drop off.
    vllms_warning = getattr(planner, _VLLMS_WARNING, None)
    with replaced(planner, _VLLMS_WARNING, lambda *args: None):
        groups = group_layers(vllm_config, kv_cache_spec)
    if not _drops_trailing_block(vllm_config) or any(group.is_eagle_group for group in groups):
        return groups

    drafter = _drafters_layers(kv_cache_spec)
    if drafter and (
        settings.draft_groups is DraftGroups.ON or _helps(vllm_config, groups, drafter)
    ):
        flagged = [at for at, group in enumerate(groups) if drafter.intersection(group.layer_names)]
        for at in flagged:
            groups[at].is_eagle_group = True
            setattr(groups[at], _FLAGGED_HERE, True)
        _log_once(logging.INFO, f"kvscrub: the drafter's cache groups are {flagged}.")
    elif drafter and vllms_warning is not None:
        vllms_warning(vllm_config, groups)
    elif not drafter and any(map(_is_mamba, kv_cache_spec.values())):
        _log_once(
            logging.WARNING,
            "kvscrub cannot tell which cache groups are the drafter's, so vLLM takes all of "
            "them, the Mamba groups too. That can cost prefix hits, or before 0.26 overstate them.",
        )
    return groups


def _keep_flags(project: Callable[..., list[Any]], groups: list[Any], *args: Any) -> list[Any]:
    """The scheduler reads the first pipeline stage's groups, which lose a later stage's flags."""
    projected = project(groups, *args)
    for group, of_worker in zip(groups, projected, strict=True):
        of_worker.is_eagle_group |= getattr(group, _FLAGGED_HERE, False)
    return projected


def _drops_trailing_block(vllm_config: Any) -> bool:
    """From 0.30 the drop can be switched off."""
    speculation = vllm_config.speculative_config
    if speculation is None:
        return False
    return bool(getattr(speculation, "use_eagle_block_drop", speculation.use_eagle)())


def _drafters_layers(specs: Mapping[str, Any]) -> set[str]:
    """The target's layers are registered first, and the drafter's last.

    Some runners move the recurrent layers to the end, so the last of the others counts too.
    """
    names = list(specs)
    others = [name for name in names if not _is_mamba(specs[name])]
    for prefix in map(_prefix, names[-1:] + others[-1:]):
        if prefix != _prefix(names[0]):
            return {name for name in names if _prefix(name) == prefix}
    return set()


def _prefix(layer_name: str) -> str:
    return layer_name.partition(".")[0]


def _helps(vllm_config: Any, groups: list[Any], drafter: set[str]) -> bool:
    """In two kinds of hybrid. In the others that were measured, the flags lose hits or do nothing.

    Connectors read the flags too, which is untested.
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
    if len({spec.block_size for spec in specs.values()}) == 1:
        return _lookup_overstates_hits()
    # Taken for the drafter's, the target's group with the larger blocks gives up one of those.
    of_target = {spec.block_size for name, spec in attention.items() if name not in drafter}
    return len(of_target) > 1 and {specs[name].block_size for name in drafter} == {min(of_target)}


def _lookup_overstates_hits() -> bool:
    """It lets each draft group look one block further, and a Mamba group never gives that back.

    So a hit can claim more tokens than its blocks hold. From 0.26 it exempts Mamba by name.
    """
    from vllm.v1.core.kv_cache_coordinator import HybridKVCacheCoordinator

    return "MambaSpec" not in HybridKVCacheCoordinator.find_longest_cache_hit.__code__.co_names


def _is_mamba(spec: Any) -> bool:
    from vllm.v1.kv_cache_interface import MambaSpec

    return isinstance(spec, MambaSpec)
