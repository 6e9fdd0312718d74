"""vllm-ascend on a 310P, where attention and recurrent state share no bytes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvscrub.adapters.block_ids import pack_block_ids
from kvscrub.adapters.layout import plan_layout
from kvscrub.adapters.runner import Cleared, GroupViews, RunnerZeroer, received_by
from kvscrub.adapters.selection import create_zeroer
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.ascend import layers
from kvscrub.ascend.direct import DirectZeroer, merge_neighbours, warn_once
from kvscrub.ascend.runner import AscendRunner
from kvscrub.ascend.vendor import ATTENTION_SETTING


class Runner310P(AscendRunner):
    def create_zeroer(
        self, num_blocks: int, backend: str, settings: Mapping[str, str]
    ) -> RunnerZeroer:
        views, specs = self.cache_views(), self._specs
        # Proves that different ids share no bytes, in any two groups.
        plan_layout(views, num_blocks)
        pools = [
            _Pool(
                groups,
                create_zeroer({group: views[group] for group in groups}, num_blocks, backend),
                all(layers.is_attention(s) for group in groups for s in specs[group].values()),
            )
            for groups in _groups_that_share_storage(views)
        ]
        speculation = self._runner.speculative_config
        draft_tokens = speculation.num_speculative_tokens if speculation else 0
        # With two or more, the drafter reads attention slots that were never written.
        is_needed = draft_tokens >= 2 and self._runner.kv_cache_config.has_mamba_layers
        return _Zeroer310P(pools, settings[ATTENTION_SETTING], is_needed)

    def install(self, zeroer: RunnerZeroer) -> None:
        self._replace_zeroer(zeroer)
        # 0.35 erases a step's ids unless this holds. Its other gate is in the zeroer just replaced.
        self._runner._needs_kv_cache_zeroing_310p = lambda kv_cache_config: True


class _Pool(NamedTuple):
    """Cache groups that share storages with each other, and with no other group."""

    groups: list[int]
    zeroer: KVBlockZeroer
    is_attention: bool


class _Zeroer310P(RunnerZeroer):
    """Clears a new block only in the pool of the group that received it."""

    def __init__(self, pools: Sequence[_Pool], setting: str, is_attention_needed: bool) -> None:
        super().__init__([pool.zeroer for pool in pools])
        self.needs_groups = len(pools) > 1
        self._pools = pools
        self._attention_groups = [g for pool in pools if pool.is_attention for g in pool.groups]
        self._setting = setting
        self._is_attention_needed = is_attention_needed

    @property
    def limits(self) -> list[str]:
        if self._clears_attention or not self._attention_groups:
            return []
        if self._setting == "needed":
            return [f"attention blocks are not cleared, because {ATTENTION_SETTING}=needed"]
        return [
            f"attention blocks are not cleared, because {self._slow_because}; "
            f"{ATTENTION_SETTING}=all clears them with very slow slice writes"
        ]

    @property
    def details(self) -> dict[str, str]:
        return {
            "attention": self._policy,
            "attention_write": "slices" if self._slow_because else "memset",
        }

    def _zero(self, block_ids: list[int], count: Cleared) -> None:
        # All are checked before any pool writes.
        pack_block_ids(block_ids, self.num_blocks)
        # Read once, so that a step in which the memset fails is still cleared in full.
        cleared_attention = self._clears_attention
        cleared: set[int] = set()
        for pool in self._pools:
            if cleared_attention or not pool.is_attention:
                share = self._share_of(pool, block_ids)
                pool.zeroer.zero_block_ids(share)
                count["bytes"] += len(share) * pool.zeroer.bytes_per_block
                cleared.update(share)
        count["blocks"] += len(cleared)
        if cleared_attention and not self._clears_attention:
            warn_once("kvscrub now protects this worker only in part: %s.", *self.limits)

    def _share_of(self, pool: _Pool, block_ids: list[int]) -> list[int]:
        """The ids that a pool received, and any that would split one memset into two.

        Those are new blocks of another attention pool, so in this one nothing holds them.
        """
        own = received_by(pool.groups, block_ids)
        if not pool.is_attention or pool.groups == self._attention_groups:
            return own
        is_own = set(own).__contains__
        share: list[int] = []
        for span in merge_neighbours(received_by(self._attention_groups, block_ids)):
            if inside := list(filter(is_own, span)):
                share += range(inside[0], inside[-1] + 1)
        return share

    @property
    def _clears_attention(self) -> bool:
        return self._is_attention_needed or self._policy == "all"

    @property
    def _policy(self) -> str:
        if self._setting == "auto":
            return "needed" if self._slow_because else "all"
        return self._setting

    @property
    def _slow_because(self) -> str | None:
        reasons = (part.slow_because for part in self._parts if isinstance(part, DirectZeroer))
        return next(filter(None, reasons), None)


def _groups_that_share_storage(groups: list[GroupViews]) -> list[list[int]]:
    pools: list[tuple[list[int], set[int]]] = []
    for index, group in enumerate(groups):
        members = [index]
        storages = {v.tensor.untyped_storage().data_ptr() for vs in group.values() for v in vs}
        for pool in [pool for pool in pools if pool[1] & storages]:
            pools.remove(pool)
            members += pool[0]
            storages |= pool[1]
        if storages:
            pools.append((members, storages))
    return [members for members, _ in pools]
