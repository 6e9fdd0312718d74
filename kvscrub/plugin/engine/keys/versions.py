"""Which weights and adapters the workers have, and the key that follows from them.

A key comes from a digest of the contents, and not from a counter, so replicas with the same weights
agree without talking to each other. A call that may have changed anything only marks the digest as
stale. The workers take it again when a request needs it. If they cannot read all of their weights,
every digest after the first is a new one.
"""

import hashlib
from collections.abc import Collection, Mapping
from itertools import islice
from time import monotonic
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from kvscrub.plugin.compat.engine import has_workers_in_process
from kvscrub.plugin.compat.protocols import EngineCore, LoRARequest
from kvscrub.plugin.compat.weights import FileStamp, settings_that_change_kv, stamp_of
from kvscrub.plugin.engine.keys.hashes import STOCK
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.ranks import ranks_in_step, union_over_ranks
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.messages.weights import WriteFlag

T = TypeVar("T")

_MOST_ADAPTERS = 65_536
_REST_AFTER_READ = 100
"""A read that can wait is not repeated for this many times as long as it took."""
_MOST_SECONDS_WITHOUT_KEY = 2
"""Until the weights are read again, no new request can hit, and a read can be slow."""


def key_from(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest(), "big")


def short_name(text: str) -> str:
    return f"{key_from(text):064x}"[:32]


class _Adapter(NamedTuple):
    path: str | None
    """None if it must be read again before its next use."""
    stamp: FileStamp
    digest: str | None


class Versions:
    """A digest of None stands for weights that are not known, such as those halfway through an
    update. Under `external_launcher`, all ranks must make the calls that read together."""

    def __init__(self, engine: EngineCore, has_lasting_store: bool) -> None:
        """A store that outlives the engine needs a key even while the weights are unchanged."""
        self._executor, self._config = engine.model_executor, engine.vllm_config
        self.has_other_ranks = bool(ranks_in_step(self._config))
        self._has_lasting_store = has_lasting_store
        self._settings = settings_that_change_kv(self._config)
        self.are_weights_stale = False
        self.stale_adapters: set[int] = set()
        self._adapters: dict[int, _Adapter] = {}
        self._first_adapters: dict[str, str] = {}
        """By name, the digest for which an adapter has vLLM's own hashes."""
        self._num_retired = 0
        self._next_read_of_weights = self._next_look_at_files = 0.0

        self.write_flag: WriteFlag | None = None
        if has_workers_in_process(self._executor):
            call_workers(self._executor, worker_calls.watch_weights, self.mark_stale)
        else:
            with WriteFlag.create() as (self.write_flag, path):
                call_workers(self._executor, worker_calls.watch_weights, path)
        self.weights, self._readable = self._digest_weights()
        self._first_weights, self._first_readable = self.weights, self._readable
        self._stock_weights = self.weights
        """The digest for which requests have vLLM's own hashes."""

    def key_for(self, adapter: LoRARequest | None) -> int | None:
        """Return the key as of the last read, or None if that left something unknown."""
        if not self.digests_for(adapter):
            return None
        if self._has_lasting_store:
            return self.key_between_engines(adapter)
        # Without the settings, because LMCache's prefill and decode servers must agree on this.
        return STOCK if self.is_unchanged(adapter) else self._key_with("", adapter)

    def key_between_engines(self, adapter: LoRARequest | None) -> int:
        """Return the key for a store that engines with other settings may have filled."""
        return self._key_with(self._settings, adapter)

    def _key_with(self, settings: str, adapter: LoRARequest | None) -> int:
        of_adapter = self._digest_of(adapter) if adapter else ""
        return key_from(f"{settings} {self.weights} {self._num_retired}{of_adapter}")

    def digests_for(self, adapter: LoRARequest | None) -> str | None:
        """Return those of the weights and the adapter, or None if one is not known."""
        return self._with_adapter(self.weights, adapter)

    def readable_digests_for(self, adapter: LoRARequest | None) -> str | None:
        """As `digests_for`, but without what stands for the weights that cannot be read."""
        return self._with_adapter(self._readable, adapter)

    def _with_adapter(self, weights: str | None, adapter: LoRARequest | None) -> str | None:
        of_adapter = self._digest_of(adapter) if adapter else ""
        return None if weights is None or of_adapter is None else weights + of_adapter

    def has_unread_weights(self) -> bool:
        return self._first_weights != self._first_readable

    def name_if_not_updated(self, checkpoint: str, adapter: LoRARequest | None) -> str | None:
        """Add the adapter to the checkpoint's name, which holds however the ranks split it.

        Return None if the weights may no longer be those of the checkpoint.
        """
        of_adapter = self._digest_of(adapter) if adapter else ""
        if self.weights is None or self.weights != self._first_weights or of_adapter is None:
            return None
        # Every rank has read the whole adapter.
        return " ".join([checkpoint, *sorted(set(of_adapter.split()))])

    def is_unchanged(self, adapter: LoRARequest | None) -> bool:
        if adapter and self._digest_of(adapter) != self._first_adapters.get(adapter.lora_name):
            return False
        return self.weights == self._stock_weights and not self._num_retired

    def return_to_stock_hashes(self) -> None:
        """Use vLLM's own hashes again, if the readable weights are those of start-up.

        Call this only if nothing can be hit, so that a write to the others cannot matter.
        """
        if self.weights is not None and self._readable == self._first_readable:
            self._stock_weights = self.weights

    def _digest_of(self, adapter: LoRARequest) -> str | None:
        known = self._adapters.get(adapter.lora_int_id)
        return known.digest if known and known.path == adapter.lora_path else None

    def mark_stale(self, adapter_id: int | None = None) -> None:
        """With no id, the weights and every adapter may have changed."""
        if adapter_id is None:
            self.are_weights_stale = True
        elif adapter_id in self._adapters:
            self.stale_adapters.add(adapter_id)

    def look_at_write_flag(self) -> None:
        if self.write_flag and self.write_flag.has_changed():
            self.are_weights_stale = True

    def look_at_files(self, adapters: Collection[LoRARequest]) -> None:
        """Mark the adapters that are not known, or whose files have changed since their read."""
        start = monotonic()
        for adapter in adapters:
            known = self._adapters.get(adapter.lora_int_id)
            if not known or known[:2] != (adapter.lora_path, stamp_of(adapter)):
                self.stale_adapters.add(adapter.lora_int_id)
        self._next_look_at_files = start + _REST_AFTER_READ * (monotonic() - start)

    def is_look_at_files_due(self) -> bool:
        return monotonic() >= self._next_look_at_files

    def may_be_updating(self) -> bool:
        """Whether the last read found new weights so recently that the update may be going on."""
        return monotonic() < self._next_read_of_weights and not self.has_other_ranks

    def agree_on_what_is_stale(self, has_stepped_since: bool) -> bool:
        """Return whether any rank has taken a step since its weights became stale."""
        own = (self.are_weights_stale, has_stepped_since, frozenset(self.stale_adapters))
        ranks = union_over_ranks(self._config, {own})
        self.are_weights_stale = any(is_stale for is_stale, _, _ in ranks)
        self.stale_adapters.update(*(adapters for _, _, adapters in ranks))
        return any(has_stepped for _, has_stepped, _ in ranks)

    def read_weights(self) -> bool:
        """Return whether they differ from those of the last read."""
        start, before = monotonic(), self.weights
        (self.weights, self._readable), self.are_weights_stale = self._digest_weights(), False
        self.stale_adapters.update(self._adapters)
        if has_changed := self.weights != before or before is None:
            now = monotonic()
            rest = min(_REST_AFTER_READ * (now - start), _MOST_SECONDS_WITHOUT_KEY)
            self._next_read_of_weights = now + rest
        return has_changed

    def read_adapters(self, in_use: Mapping[int, LoRARequest]) -> bool:
        """Read the stale ones that are in use, and leave the rest. Return whether any changed."""
        stale, self.stale_adapters, has_changed = self.stale_adapters, set(), False
        for adapter_id in sorted(stale):
            before = self._adapters.pop(adapter_id, None)
            if adapter := in_use.get(adapter_id):
                stamp = stamp_of(adapter)
                answers = call_workers(self._executor, worker_calls.digest_adapter, adapter)
                of_ranks = self._of_all_ranks(answers)
                digest = " ".join(of_ranks) if of_ranks else None
                self._adapters[adapter_id] = _Adapter(adapter.lora_path, stamp, digest)
                # A name is never dropped from these, because its blocks may still be cached.
                if digest and len(self._first_adapters) < _MOST_ADAPTERS:
                    self._first_adapters.setdefault(adapter.lora_name, digest)
                earlier = before.digest if before else self._first_adapters.get(adapter.lora_name)
                has_changed |= digest != earlier
            elif before:
                self._adapters[adapter_id] = before._replace(path=None)
        for oldest in list(islice(self._adapters, max(len(self._adapters) - _MOST_ADAPTERS, 0))):
            del self._adapters[oldest]
        return has_changed

    def mark_weights_unknown(self) -> None:
        """This lasts until the next read."""
        self.weights = self._readable = None

    def retire_keys(self) -> None:
        """Use none of the keys so far again, because other weights have cached blocks under one."""
        self._num_retired += 1

    def _digest_weights(self) -> tuple[str | None, str | None]:
        """Return the digest of all the weights, and that of the readable ones."""
        ranks = self._of_all_ranks(call_workers(self._executor, worker_calls.digest_weights))
        if ranks is None:
            return None, None
        whole = " ".join(one.readable + one.unread for one in ranks)
        return whole, " ".join(one.readable for one in ranks)

    def _of_all_ranks(self, of_workers: list[T | None]) -> list[T] | None:
        """Return None if any rank has no answer."""
        answers = of_workers
        if self.has_other_ranks:
            by_rank = dict(union_over_ranks(self._config, {(dist.get_rank(), of_workers[0])}))
            answers = [by_rank[rank] for rank in sorted(by_rank)]
        return None if None in answers else [one for one in answers if one is not None]
