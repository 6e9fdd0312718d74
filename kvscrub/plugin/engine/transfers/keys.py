"""The connectors whose stores have keys of their own, in place of vLLM's block hashes.

Such a key is made from the tokens, and leaves out things that a block depends on. The connector is
not shown a request that has one of those, so it neither loads nor stores it. Every request depends
on the weights, so their key is put into the connector's. Where a peer waits for every request, as
with LMCache's prefill and decode, the salt and the adapter are put there too. That peer
may have started from another checkpoint, so the weights are there even while they are unchanged.
"""

import copy
import hashlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, cast

from kvscrub.integration.attributes import require
from kvscrub.integration.connectors import Label, Omits, OwnKey
from kvscrub.plugin.compat.connector_lmcache import drop_lookup
from kvscrub.plugin.compat.protocols import KVConnector, Request, Scheduler, SchedulerOutput
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.patching import Attachment

LMCACHE_TAG = "lmcache.tag.kvscrub"
_MARKED_TOKENS, _BITS_PER_TOKEN = 4, 30
"""A marked token must fit a signed 32-bit integer."""

_WEIGHTS: Attachment[int] = Attachment("key_of_weights")
"""Kept on a request. It is 0 while the request has vLLM's own hashes."""
_DIGESTS: Attachment[str | None] = Attachment("digests_of_weights")
_IS_KEPT_OUT: Attachment[bool] = Attachment("is_kept_from_stores")


class StoreKeys:
    def __init__(self, scheduler: Scheduler, plan: ConnectorPlan) -> None:
        self._scheduler, self._plan = scheduler, plan
        self.may_have_missed_update = False
        """Whether weights that cannot be read may have changed, which no digest would show."""

    def note_request(self, request: Request, key: int, digests: str | None) -> None:
        """Call this whenever the request's key is set.

        `digests` is None unless those weights alone compute the request's KV.
        """
        if not (own_keys := self._plan.with_own_keys):
            return
        awaited = [one for one in own_keys if own_keys[one].is_awaited and _WEIGHTS.is_set(request)]
        labels = {member: _label_of(own_keys[member], request) for member in awaited}
        _WEIGHTS.set(request, key)
        _DIGESTS.set(request, digests)
        for member, label in labels.items():
            if label != _label_of(own_keys[member], request):
                drop_lookup(member, request.request_id)

    def keep_out(self, request: Request) -> None:
        _IS_KEPT_OUT.set(request, True)

    def may_load(self, member: KVConnector, request: Request) -> bool:
        if own_key := self._plan.with_own_keys.get(member):
            is_stale = self.may_have_missed_update and own_key.goes_by_digests and own_key.is_sender
            return not is_stale and _is_shown(own_key, request)
        return not (_IS_KEPT_OUT.is_set(request) and member in self._plan.with_own_cache)

    def as_seen_by(self, member: KVConnector, request: Request) -> Request | None:
        """Return what to give the connector in place of the request, or None to leave it out."""
        if member not in self._plan.with_own_keys:
            return request
        changes = _changes_for(self._plan.with_own_keys[member], request)
        if changes is None:
            return None
        return cast(Request, _RequestView(request, changes)) if changes else request

    # The wrappers.

    def on_new_request(
        self, member: KVConnector, original: Callable[[Request], None], request: Request
    ) -> None:
        if shown := self.as_seen_by(member, request):
            original(shown)

    def request_finished(
        self, member: KVConnector, original: Callable[..., object], request: Request, *args: object
    ) -> object:
        """Their workers report the end of every request, so even one that was left out must pass.

        LMCache would stop the engine if that request's parameters asked for its statistics.
        FlexKV stores a request here, so it is given a salt that no other request has.
        """
        if shown := self.as_seen_by(member, request):
            return original(shown, *args)
        changes: dict[str, object] = {"kv_transfer_params": None}
        if self._plan.with_own_keys[member].label is Label.SALT:
            changes["cache_salt"] = secrets.token_hex(16)
        return original(_RequestView(request, changes), *args)

    def build_connector_meta(
        self,
        member: KVConnector,
        original: Callable[[SchedulerOutput], object],
        scheduler_output: SchedulerOutput,
    ) -> object:
        """These connectors find what to store in the step's lists of requests."""
        own_key, requests = self._plan.with_own_keys[member], self._scheduler.requests
        step, admitted = copy.copy(scheduler_output), []
        for new in step.scheduled_new_reqs:
            if (changes := _changes_for(own_key, requests[new.req_id])) is not None:
                admitted.append(copy.copy(new))
                vars(admitted[-1]).update({n: changes[n] for n in changes.keys() & vars(new)})
        step.scheduled_new_reqs = admitted
        running = step.scheduled_cached_reqs
        is_shown = [_is_shown(own_key, requests[name]) for name in running.req_ids]
        if not all(is_shown):
            step.scheduled_cached_reqs = copy.copy(running)
            for name, column in vars(running).items():
                if isinstance(column, list):
                    vars(step.scheduled_cached_reqs)[name] = list(compress(column, is_shown))
        metadata = original(step)
        if own_key.is_awaited:
            # LMCache keeps a request's first tag, which must not name KV from after an update.
            for transfer in require(metadata, "requests"):
                if _IS_KEPT_OUT.is_set(request := requests[transfer.req_id]):
                    tag = _tag_for(_label_of(own_key, request))
                    transfer.request_configs = (require(transfer, "request_configs") or {}) | tag
        return metadata


def _is_shown(own_key: OwnKey, request: Request) -> bool:
    omits = own_key.omits
    # LMCache reads its tags from the sampling parameters, which a pooling request lacks.
    can_be_labelled = own_key.label is not Label.LMCACHE_TAG or request.sampling_params is not None
    return not (
        (_IS_KEPT_OUT.is_set(request) and not own_key.is_awaited)
        or (request.cache_salt and Omits.SALT in omits)
        or (request.lora_request and Omits.ADAPTER in omits)
        or (request.prompt_embeds is not None and Omits.EMBEDDINGS in omits)
        or (request.mm_features and Omits.MEDIA in omits)
        or (not can_be_labelled and _label_of(own_key, request))
    )


def _label_of(own_key: OwnKey, request: Request) -> int:
    """Return what to put into the connector's key, or 0 if that is complete without it."""
    key, adapter = _WEIGHTS.get_or(request, 0), request.lora_request
    # A client's own value for the tag must be replaced, or it could name another's chunks.
    has_tag = isinstance(transfer := request.kv_transfer_params, dict) and LMCACHE_TAG in transfer
    digests = _DIGESTS.get_or(request, None) if own_key.goes_by_digests else None
    has_more = digests or request.cache_salt or adapter or has_tag
    if own_key.label is not Label.LMCACHE_TAG or not has_more:
        return key
    parts = digests or key, request.cache_salt, adapter and adapter.lora_name
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest(), "big")


def _tag_for(label: int) -> dict[str, str]:
    return {LMCACHE_TAG: f"{label:064x}"[:32]}


def _changes_for(own_key: OwnKey, request: Request) -> dict[str, object] | None:
    """Return the request's fields that carry its label, or None if it is left out."""
    if not _is_shown(own_key, request):
        return None
    if not (key := _label_of(own_key, request)):
        return {}
    if own_key.label is Label.SALT:
        return {"cache_salt": f"{key:064x}{request.cache_salt or ''}"}
    if own_key.label is Label.TOKENS:
        return {
            "prompt_token_ids": _MarkedTokens(require(request, "prompt_token_ids"), key)[:],
            "all_token_ids": _MarkedTokens(require(request, "all_token_ids"), key),
        }
    params = copy.copy(request.sampling_params)
    extra = require(params, "extra_args") or {}
    transfer = extra.get("kv_transfer_params")
    transfer = (transfer if isinstance(transfer, dict) else {}) | _tag_for(key)
    setattr(params, "extra_args", extra | {"kv_transfer_params": transfer})  # noqa: B010
    return {"sampling_params": params}


class _RequestView:
    """A request with other values in a few fields. A connector can keep it, and sees it advance."""

    def __init__(self, request: Request, changes: dict[str, object]) -> None:
        vars(self).update(changes, _request=request)

    def __getattr__(self, name: str) -> object:
        return getattr(self._request, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._request, name, value)


class _MarkedTokens(Sequence[int]):
    """A growing list of tokens, with a key in its first few, from which every hash chains.

    LMCache puts an image's hash into its key in the same way.
    """

    def __init__(self, tokens: Sequence[int], key: int) -> None:
        self._tokens, self._key = tokens, key

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[int]:
        return iter(self._slice(slice(None)))

    def __getitem__(self, index: int | slice) -> Any:  # noqa: ANN401
        if isinstance(index, slice):
            return self._slice(index)
        position = range(len(self))[index]
        return self._slice(slice(position, position + 1))[0]

    def _slice(self, part: slice) -> list[int]:
        positions, tokens = range(len(self))[part], list(self._tokens[part])
        for position in range(_MARKED_TOKENS):
            if position in positions:
                mark = (self._key >> position * _BITS_PER_TOKEN) % (1 << _BITS_PER_TOKEN)
                tokens[positions.index(position)] ^= mark
        return tokens
