"""The trials of the features that erase blocks, and of the audit, which verifies them."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.check.check_engine import CheckEngine
from kvscrub.commands.check.findings import Residue
from kvscrub.commands.check.object_store import uses_object_store
from kvscrub.commands.check.prompts import Prompts
from kvscrub.commands.check.trial import (
    NO_FREE_BLOCK,
    NO_HIT,
    FeatureFailedError,
    NotMeasuredError,
    Tenant,
    serve_tenant,
    why_no_prompt_hits,
)
from kvscrub.plugin.frontend.audit import audit
from kvscrub.plugin.frontend.forget import forget
from kvscrub.plugin.frontend.reset import reset
from kvscrub.plugin.messages.audit import Finding

Result = TypeVar("Result")

_LONGEST_RETENTION_SECONDS = 10
_EXPIRY_SECONDS = 1
"""Retention promises to zero a block within this time after it is due."""


def try_free_mode(left_in_free_blocks: Residue) -> str:
    if not left_in_free_blocks["used_bytes"]:
        raise NotMeasuredError(NO_FREE_BLOCK)
    if left := left_in_free_blocks["nonzero_bytes"]:
        raise FeatureFailedError(f"free blocks still held data after the request: {left:,} bytes")
    return f"the {left_in_free_blocks['used_bytes']:,} bytes that a request freed were zero"


class ErasureTrials:
    def __init__(
        self, engine: CheckEngine, prompts: Prompts, retention_seconds: float | None
    ) -> None:
        self._engine = engine
        self._retention_seconds = retention_seconds
        length = engine.shortest_prompt_that_hits
        self._prompt = prompts.new(length)
        self._other_prompt = prompts.new(1)
        self._why_no_hit = why_no_prompt_hits(engine, prompts, length)

    def try_forget(self) -> str:
        engine = self._engine
        tenant, had = self._serve_tenant_with_data()
        started_at = time.monotonic()
        neighbour = serve_tenant(engine, self._prompt, "last blocks")
        kept = engine.cached_among(neighbour.blocks)
        before = engine.residue(kept)
        receipt = _unless_refused(partial(forget, engine.llm, tenant.salt))
        is_neighbour_harmed = engine.cached_among(kept) != kept or engine.residue(kept) != before
        may_have_expired = time.monotonic() - started_at > (self._retention_seconds or float("inf"))

        is_in_connector = self._expect_erased(tenant, "the forget")
        if is_neighbour_harmed and not may_have_expired:
            raise FeatureFailedError("the forget also erased another tenant's cached blocks")
        if (is_in_connector or uses_object_store(engine.config)) and not receipt["not_reached"]:
            raise FeatureFailedError(
                "a store outside the cache has the tenant's data, and the receipt does not say so"
            )
        return self._describe_erased(had, "the forget")

    def try_reset(self) -> str:
        tenant, had = self._serve_tenant_with_data()
        self._engine.restore_free_list()
        report = _unless_refused(partial(reset, self._engine.llm))
        if self._expect_erased(tenant, "the reset") and not report["connectors_not_reset"]:
            raise FeatureFailedError(
                "the KV connector still had the prompt, and the reset's report does not say so"
            )
        return self._describe_erased(had, "the reset")

    def try_retention(self) -> str:
        assert self._retention_seconds is not None
        if self._why_no_hit:
            raise NotMeasuredError(self._why_no_hit)
        if self._retention_seconds > _LONGEST_RETENTION_SECONDS:
            raise NotMeasuredError(
                f"the check waits at most {_LONGEST_RETENTION_SECONDS} seconds for a block to "
                "expire (run it with KVSCRUB_RETENTION=2s)"
            )
        tenant, had = self._serve_tenant_with_data()
        time.sleep(self._retention_seconds + _EXPIRY_SECONDS)
        # An engine in its caller's process has no loop, so blocks expire at its next request.
        serve_tenant(self._engine, self._other_prompt, "last blocks")
        self._expect_erased(tenant, "the retention time")
        return self._describe_erased(had, "the retention time")

    def try_audit(self) -> str:
        """Poison one free block and one cached block of a zeroed cache. Both must be found."""
        engine = self._engine
        cached = engine.cached_among(serve_tenant(engine, self._prompt).blocks)
        if (free_id := engine.find_free_block()) is None:
            raise NotMeasuredError("the pool has no block outside the prefix cache")
        cached_ids = sorted(cached)[:1] if engine.is_poison_nan else []
        engine.zero_cache()
        engine.poison_blocks([free_id, *cached_ids])
        try:
            found = _unless_refused(partial(audit, engine.llm))
        finally:
            engine.zero_cache()

        _expect_blocks(found["free_with_data"], [free_id], "free blocks with data")
        if not cached_ids or (found["unread_layers"] and not found["non_finite"]):
            return "it found the one free block with data; no cached block could be given a NaN"
        _expect_blocks(found["non_finite"], cached_ids, "cached blocks with NaN")
        return "it found the one free block with data, and the one cached block with NaN"

    def _serve_tenant_with_data(self) -> tuple[Tenant, int]:
        """Return a tenant that has something to erase, and the non-zero bytes in its blocks."""
        engine = self._engine
        engine.zero_cache()
        tenant = serve_tenant(engine, self._prompt)
        if not self._why_no_hit:
            again = engine.run_request(self._prompt, "as in a server", tenant.salt, tokens=1)
            engine.step_until_idle()
            if not again.has_hit:
                raise NotMeasuredError(NO_HIT)
            tenant = tenant._replace(blocks={**tenant.blocks, **again.blocks})
        if not (had := engine.residue(tenant.blocks)["nonzero_bytes"]):
            raise NotMeasuredError("the request's blocks were already zero when it ended")
        return tenant, had

    def _expect_erased(self, tenant: Tenant, event: str) -> bool:
        """Fail if a byte or a prefix hit remains. Returns whether a KV connector has the prompt."""
        left = self._engine.residue(tenant.blocks)["nonzero_bytes"]
        again = self._engine.run_request(tenant.prompt, "as in a server", tenant.salt, tokens=1)
        remains = [f"{left:,} non-zero bytes remained"] if left else []
        if again.has_hit:
            remains.append("the prompt still hit the prefix cache")
        if remains:
            raise FeatureFailedError(f"after {event}, {' and '.join(remains)}")
        return bool(again.cached_tokens)

    def _describe_erased(self, had: int, event: str) -> str:
        hit = "there was no prefix hit to lose" if self._why_no_hit else "the prefix hit was gone"
        return f"after {event}, none of {had:,} non-zero bytes remained, and {hit}"


def _unless_refused(call: Callable[[], Result]) -> Result:
    """A refusal breaks no promise, because the caller is told that nothing was done."""
    try:
        return call()
    except InvalidValueError as refusal:
        raise NotMeasuredError(f"the call was refused ({refusal})") from None


def _expect_blocks(findings: Iterable[Finding], expected: list[int], kind: str) -> None:
    listed = {block_id for finding in findings for block_id in finding["blocks"]}
    if missed := set(expected) - listed:
        raise FeatureFailedError(f"the audit did not list block {min(missed)} among the {kind}")
    if invented := listed - set(expected):
        raise FeatureFailedError(
            f"the audit listed the zero block {min(invented)} among the {kind}"
        )
