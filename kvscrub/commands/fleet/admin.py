"""Audit, reset and forget: what each sends to a server, and its table of the answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, ClassVar

from kvscrub.commands.client.http import Client, RequestError
from kvscrub.commands.fleet.calls import Answer, Result
from kvscrub.commands.fleet.table import count_of, render_table

_MOST_FINDINGS_SHOWN = 5
_DAMAGE = {"corrupt": "corrupt", "non_finite": "NaN or infinity in"}


@dataclass(frozen=True)
class _AdminOperation(ABC):
    admin_key: str = field(repr=False)
    body: dict[str, Any] | None = field(repr=False)
    allows_unreached: bool = False

    route: ClassVar[str]
    answer_name: ClassVar[str]
    types: ClassVar[dict[str, type | UnionType]]
    """The keys of an answer that are read here. A 200 from something else must not count."""
    columns: ClassVar[tuple[str, ...]]

    @property
    def secrets(self) -> list[str]:
        return [self.admin_key, (self.body or {}).get("cache_salt", "")]

    async def ask(self, client: Client, seconds: float) -> Answer:
        answer: Answer = await client.json(
            "GET" if self.body is None else "POST",
            f"/v1/kvscrub/{self.route}",
            self.body,
            seconds=seconds,
            headers={"X-Kvscrub-Key": self.admin_key},
        )
        if not self.is_valid(answer):
            raise RequestError(f"the answer is not kvscrub's {self.answer_name}")
        return answer

    def is_valid(self, answer: object) -> bool:
        return isinstance(answer, dict) and all(
            key in answer and isinstance(answer[key], kind) for key, kind in self.types.items()
        )

    def is_ok(self, answer: Answer) -> bool:
        return True

    def as_json(self, answer: Answer | None) -> dict[str, Any]:
        return {self.answer_name: answer}

    def render(self, results: Sequence[Result]) -> str:
        answers = [result.answer for result in results if result.answer is not None]
        summary = self.summary(answers, len(results))
        return render_table(results, self.columns, self.cells, self.notes, summary)

    @abstractmethod
    def cells(self, answer: Answer) -> list[object]: ...

    @abstractmethod
    def notes(self, answer: Answer) -> Iterator[str]: ...

    @abstractmethod
    def summary(self, answers: list[Answer], servers: int) -> list[tuple[str, str]]: ...


class Audit(_AdminOperation):
    route = answer_name = "audit"
    types: ClassVar = {
        **dict.fromkeys(["held_blocks", "cached_blocks", "verified_blocks"], int),
        **dict.fromkeys([*_DAMAGE, "free_with_data", "null_block", "unread_layers"], list),
    }
    columns = ("Outcome", "Held", "Cached", "Verified", "Corrupt", "NaN", "Free with data")

    def is_valid(self, answer: Any) -> bool:
        return super().is_valid(answer) and all(
            _is_finding(each) for key in (*_DAMAGE, "free_with_data") for each in answer[key]
        )

    def cells(self, answer: Answer) -> list[object]:
        return [
            "DAMAGED" if _is_damaged(answer) else "no damage",
            *(answer[f"{kind}_blocks"] for kind in ("held", "cached", "verified")),
            *(_count_blocks(answer[key]) for key in (*_DAMAGE, "free_with_data")),
        ]

    def notes(self, answer: Answer) -> Iterator[str]:
        findings = [(label, each) for key, label in _DAMAGE.items() for each in answer[key]]
        for label, each in findings[:_MOST_FINDINGS_SHOWN]:
            layer = f", first in {each['layers'][0]}" if each["layers"] else ""
            blocks = count_of(len(each["blocks"]), "block")
            yield f"engine {each['engine']}, rank {each['rank']}: {label} {blocks}{layer}"
        if len(findings) > _MOST_FINDINGS_SHOWN:
            yield f"--json shows all {len(findings)} findings"
        if answer["null_block"]:
            yield "block 0 holds NaN or infinity, which in a hybrid model can be valid bytes"
        if layers := answer["unread_layers"]:
            yield f"{count_of(len(layers), 'layer')} could not be searched for NaN"

    def summary(self, answers: list[Answer], servers: int) -> list[tuple[str, str]]:
        scope = "the tenant's blocks" if self.body else "the whole cache"
        text = f"audited {scope} on {len(answers)} of {count_of(servers, 'server')}"
        if damaged := sum(map(_is_damaged, answers)):
            text += f", and found DAMAGE on {damaged}"
        if self.body and answers:
            keeping = sum(
                any(answer[key] for key in ("held_blocks", "cached_blocks", "free_with_data"))
                for answer in answers
            )
            text += f"; the tenant has data in the cache on {keeping or 'none'} of them"
        return [("Result", text)]


class _Erasure(_AdminOperation):
    unreached_key: ClassVar[str]

    def is_ok(self, answer: Answer) -> bool:
        return self.allows_unreached or not answer[self.unreached_key]

    def cells(self, answer: Answer) -> list[object]:
        return ["INCOMPLETE" if answer[self.unreached_key] else "erased"]

    def notes(self, answer: Answer) -> Iterator[str]:
        return (f"not erased: {place}" for place in answer[self.unreached_key])

    def summary(self, answers: list[Answer], servers: int) -> list[tuple[str, str]]:
        incomplete = sum(bool(answer[self.unreached_key]) for answer in answers)
        text = f"erased on {len(answers) - incomplete} of {count_of(servers, 'server')}"
        if incomplete:
            text += f"; on {incomplete}, data may REMAIN in the places above, until you erase those"
        if failed := servers - len(answers):
            text += f"; {failed} FAILED and may still have the data, so call again"
        return [("Result", text)]


class Reset(_Erasure):
    route, answer_name, unreached_key = "reset", "report", "connectors_not_reset"
    types: ClassVar = {"workers": list, "connectors_not_reset": list}
    columns = ("Outcome", "Workers")

    def cells(self, answer: Answer) -> list[object]:
        return [*super().cells(answer), len(answer["workers"])]


class Forget(_Erasure):
    route, answer_name, unreached_key = "forget", "receipt", "not_reached"
    _counts = ("blocks", "bytes", "offloaded_blocks", "files", "aborted_requests")
    types: ClassVar = {
        **dict.fromkeys(_counts, int),
        **dict.fromkeys(["host", "salt_digest"], str),
        "salt_seen": bool | None,
        "not_reached": list,
    }
    columns = ("Outcome", "Host", "Salt seen", "Blocks", "Bytes", "Offloaded", "Files", "Aborted")

    def cells(self, answer: Answer) -> list[object]:
        seen = {True: "yes", False: "no", None: "unknown"}[answer["salt_seen"]]
        return [*super().cells(answer), answer["host"], seen, *map(answer.get, self._counts)]

    def summary(self, answers: list[Answer], servers: int) -> list[tuple[str, str]]:
        rows = super().summary(answers, servers)
        if answers:
            text = f"its SHA-256 starts with {answers[0]['salt_digest']}"
            if all(answer["salt_seen"] is False for answer in answers):
                text += "; NO server that answered has seen it, so check the salt and the URLs"
            rows.insert(0, ("Salt", text))
        return rows


def _is_finding(value: object) -> bool:
    match value:
        case {"engine": int(), "rank": int(), "layers": list(), "blocks": list(blocks)}:
            return all(isinstance(block, int) for block in blocks)
    return False


def _is_damaged(audit: Answer) -> bool:
    return any(audit[key] for key in _DAMAGE)


def _count_blocks(findings: list[Answer]) -> int:
    """An engine's ranks each report their share of the same block."""
    return len({(each["engine"], block) for each in findings for block in each["blocks"]})
