"""Whether prompts hit the cache, and whether they hit another salt's blocks.

With `--enable-prompt-tokens-details`, vLLM counts a request's cached tokens. Otherwise only time
tells: a long prompt that hits is answered sooner than a new one. That shows that hits happen, but
not which requests had one.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from kvscrub.commands.live_check.server import Reply, Request
from kvscrub.commands.live_check.trials import Trial

NUM_COUNTED, NUM_TIMED = 5, 12
# By chance, one request beats another in 11 of 12 trials once in 300 runs, even with no margin.
_NEEDED_WINS = 11
_SOONER = 0.8
# Fewer could be a gateway's retries, which hit their own blocks.
_NEEDED_LEAKS = 3
# The unit of `--prefix-match-unit` can be this small. Below it, counts are not in whole blocks.
_SMALLEST_BLOCK = 8

Evidence = Literal["cached_tokens", "timing"]
Pair = tuple[Reply, Reply]
"""A request, and a later one with the same prefix and another salt."""


@dataclass(frozen=True)
class _Probe:
    """A new prompt, and the replies to it again, to it under other salts, and to other prompts."""

    first: Reply
    warm: list[Reply]
    foreign: list[Reply]
    new: list[Reply]


class Hits:
    def __init__(self, new_trial: Callable[[], Trial], longest: int, replicas: int) -> None:
        self._new_trial, self._longest, self._replicas = new_trial, longest, replicas
        self._counted: list[_Probe] = []
        self._timed: list[_Probe] = []

    async def probe_counts(self) -> None:
        longest = self._longest
        # With these lengths, the counts' greatest common divisor is one block.
        for length in (longest, longest - 8, longest - 16, longest // 2, longest // 3):
            self._counted.append(await self._probe(length, ["warm", "foreign"]))

    async def probe_times(self) -> None:
        for _ in range(NUM_TIMED):
            order = random.sample(["warm", "foreign", "new"], 3)
            self._timed.append(await self._probe(self._longest, order))

    async def _probe(self, length: int, order: Sequence[str]) -> _Probe:
        trial = self._new_trial()
        text = trial.text(length)
        (first,) = await trial.send(Request(text, trial.salt, tokens=1))
        replies: dict[str, list[Reply]] = {"warm": [], "foreign": [], "new": []}
        for role in order:
            for _ in range(self._replicas):
                # Another last token keeps a gateway from answering out of a cache of its own.
                prompt = trial.text(length) if role == "new" else text[:-1] + trial.text(2)[1:]
                salt = trial.salt if role == "warm" else None
                replies[role] += await trial.send(Request(prompt, salt, tokens=1))
        return _Probe(first, **replies)

    @property
    def counts_transfers(self) -> bool:
        """Some decode servers count all that their prefill server has sent as cached."""
        return any(map(has_hit, (probe.first for probe in self._counted)))

    def evidence(self, others: Sequence[Reply] = ()) -> Evidence | None:
        """What shows that there were hits, in the probes or in these replies."""
        probed = [reply for probe in self._counted for reply in probe.warm + probe.foreign]
        if not self.counts_transfers and any(map(has_hit, [*probed, *others])):
            return "cached_tokens"
        return "timing" if _is_sooner((p.warm, p.new) for p in self._timed) else None

    def block_size(self) -> int | None:
        size = math.gcd(*(reply.cached_tokens for probe in self._counted for reply in probe.warm))
        return size if size >= _SMALLEST_BLOCK and not self.counts_transfers else None

    def leaks(self, others: Sequence[Pair]) -> list[Pair]:
        """The requests that hit another salt's blocks, in the probes or among these."""
        probed = [(probe.first, reply) for probe in self._counted for reply in probe.foreign]
        counted = [pair for pair in [*probed, *others] if has_hit(pair[1])]
        if len(counted) >= _NEEDED_LEAKS and not self.counts_transfers:
            return counted
        if self.evidence() and _is_sooner((p.foreign, p.new) for p in self._timed):
            return [(p.first, min(p.foreign, key=lambda reply: reply.seconds)) for p in self._timed]
        return []

    def keeps_salts_apart(self) -> bool:
        """Another salt's miss shows something only where the first salt's own request hits."""
        if self.counts_transfers or not (hit := [p for p in self._counted if _any_hit(p.warm)]):
            return _is_sooner((p.warm, p.foreign) for p in self._timed)
        # One hit could be a router's chance, and the shorter probes may not fill a block.
        return len(hit) > 1 and not any(_any_hit(probe.foreign) for probe in self._counted)


def _is_sooner(races: Iterable[tuple[list[Reply], list[Reply]]]) -> bool:
    """Whether the first side clearly wins. A side's best time counts, as one replica may hit."""
    return sum(_soonest(one) < _SOONER * _soonest(other) for one, other in races) >= _NEEDED_WINS


def _soonest(replies: list[Reply]) -> float:
    # A failure takes no time, and NaN is neither sooner nor later than anything.
    return min((reply.seconds for reply in replies if reply.answer), default=math.nan)


def has_hit(reply: Reply) -> bool:
    """All prompts share their first token."""
    return reply.cached_tokens > 1


def _any_hit(replies: Sequence[Reply]) -> bool:
    return any(map(has_hit, replies))
