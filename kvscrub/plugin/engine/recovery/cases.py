"""What is known of a corrupt block and of each request that held it, and the log line for both."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvscrub.plugin.engine.checksums.checker import Checker, Damage
from kvscrub.plugin.engine.checksums.checks import Reader
from kvscrub.plugin.engine.recovery.report import quote
from kvscrub.plugin.messages.checksums import When

_OCCASIONS: dict[When, str] = {
    "hit": "on a hit",
    "load": "after a load",
    "scrub": "in the background",
    "finish": "when a request gave it up",
}


class Cause(NamedTuple):
    damage: Damage
    when: When
    connector: str | None
    """The one that loaded the block, if the block was wrong when it was first read."""


@dataclass
class Case:
    """A request that may have computed from a corrupt block."""

    reader: Reader
    cause: Cause
    block_id: int
    """The first of its blocks that is corrupt, or that was computed from the corrupt one."""
    first_token: int | None
    """Where that block starts. It is not known for a block that is not in the request's table."""
    computed_ids: set[int] = field(default_factory=set)


def describe(checker: Checker, cause: Cause, case: Case | None, outcome: str) -> str:
    damage = cause.damage
    line = f"kvscrub: corrupt block {damage.block_id} on rank {damage.rank}, found "
    line += _OCCASIONS[cause.when]
    if case:
        line += f", in request {quote(case.reader.run.request.request_id)}"
    line += f". {_source_of(cause, case)}."
    if damage.is_non_finite:
        line += " It has a NaN or an infinity."
    elif not damage.is_mismatch:
        line += " It was computed from corrupt bytes, or was found to be corrupt before."
    elif damage.is_zero:
        line += " It holds nothing but zeros."
    elif other := checker.describe_mix_up(damage):
        line += f" It has the checksum of {other}, so this is a mix-up and not noise."
    return f"{line} Outcome: {outcome}."


def _source_of(cause: Cause, case: Case | None) -> str:
    from_connector = "Its bytes came from the KV connector {}".format
    if case and case.block_id != cause.damage.block_id:
        return f"The request's block {case.block_id} was computed from it"
    if cause.connector:
        return from_connector(cause.connector)
    if case is None:
        return "No running request held it"
    run, token = case.reader.run, case.first_token
    if cause.when == "hit" or (token is not None and token < run.local_hit_tokens):
        return "Its bytes came from a hit in the prefix cache"
    if token is None and (run.local_hit_tokens or run.load):
        return "The request had moved past it"
    if token is not None and run.load and token < run.load.end:
        return from_connector(type(run.load.connector).__name__)
    return "The request computed it"
