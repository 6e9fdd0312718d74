"""One run: it sends the plan's requests, and keeps what the verdict needs.

A hit changes the shapes that kernels see, so even a right one changes the log-probabilities by
rounding. Two cold runs of one prompt often agree to the last bit, and would understate that. So the
noise is measured as a hit would cause it: the prompt is sent again cold, in a batch, and with the
first token of its answer appended. Prefill then computes what decoding did before.
"""

import itertools
import math
import secrets
from collections import Counter
from statistics import median

from kvscrub.commands.live_check.answers import distance, token_ids
from kvscrub.commands.live_check.hits import Hits, Pair
from kvscrub.commands.live_check.plan import NUM_DECOYS, NUM_RETRIALS, Plan
from kvscrub.commands.live_check.server import Reply, Request, Server
from kvscrub.commands.live_check.trials import KINDS, Comparison, Kind, Trial

AT_THE_END, AFTER_EVICTION = "all again, concurrently", "all again, after the eviction traffic"
_NOISE_QUANTILE, _NOISE_FACTOR = 0.9, 4
_LEAST_TOLERANCE = 0.05
_NEEDED_TEXTS, _NEEDED_SHARE, _GROSS_FACTOR = 3, 0.2, 4
_DECOY_KEEPS = 8


def are_faults(comparisons: list[Comparison], tolerance: float | None) -> bool:
    """Whether the differences are more than rounding.

    Rounding has rare large effects, as when it changes the choice of an expert, and those depend on
    the text. So differences count if they are far past the tolerance, or show with several texts:
    in one kind of trial, or in a good share of all. Each text has a salt of its own.
    """
    if tolerance is None:
        return False
    if any(one.distance > _GROSS_FACTOR * tolerance for one in comparisons):
        return True
    differing = {(c.kind, c.warm.request.salt) for c in comparisons if c.distance > tolerance}
    # The last pass has every text, so it counts only towards the share.
    by_kind = Counter(kind for kind, _ in differing if kind not in (AT_THE_END, AFTER_EVICTION))
    num_texts = len({one.warm.request.salt for one in comparisons})
    enough_of_all = max(_NEEDED_TEXTS, _NEEDED_SHARE * num_texts)
    return (
        max(by_kind.values(), default=0) >= _NEEDED_TEXTS
        or len({salt for _, salt in differing}) >= enough_of_all
    )


class Experiment:
    def __init__(self, server: Server, plan: Plan) -> None:
        self._server, self.plan = server, plan
        self._tokens: list[int] = []
        self.trials: list[Trial] = []
        self.hits = Hits(self._new_trial, plan.longest, plan.replicas)
        self.block_size = plan.assumed_block_size
        self.cold_pairs: list[Pair] = []
        self.noise: float | None = None
        self.signal: float | None = None
        """How far an answer from another prompt's prefix is from the right one."""

    async def run(self) -> None:
        plan = self.plan
        self._tokens = await self._server.find_tokens()
        await self.hits.probe_counts()
        if not self.hits.evidence():
            self._server.expect(plan.num_timing_requests)
            await self.hits.probe_times()
        self.block_size = plan.block_size or self.hits.block_size() or self.block_size

        rounds = enumerate(plan.boundaries(self.block_size))
        tried = [
            (kind, boundary, await self._try(kind, boundary, f"{plan.seed} {number} {kind.name}"))
            for (number, boundary), kind in itertools.product(rounds, KINDS)
        ]
        trials = [trial for _, _, trial in tried]
        references = [cold for trial in trials for cold in trial.references if cold.answer]
        await self._measure_noise(references)
        await self._measure_signal(references)
        await self._evict()
        await self._ask_all_again(trials)
        for kind in KINDS:
            suspects = [
                boundary
                for one, boundary, trial in tried
                if one is kind and any(map(self.differs, trial.comparisons))
            ]
            if suspects and not are_faults(self.comparisons, self.tolerance):
                self._server.expect(NUM_RETRIALS * plan.num_requests_of(kind))
                for _ in range(NUM_RETRIALS):
                    await self._try(kind, suspects[0])

    @property
    def tolerance(self) -> float | None:
        return None if self.noise is None else max(_LEAST_TOLERANCE, _NOISE_FACTOR * self.noise)

    @property
    def comparisons(self) -> list[Comparison]:
        return [comparison for trial in self.trials for comparison in trial.comparisons]

    def differs(self, comparison: Comparison) -> bool:
        return comparison.distance > (self.tolerance or math.inf)

    def _new_trial(self, seed: str | None = None) -> Trial:
        """Without a seed, its text has never been sent, even by a run with the same `--seed`."""
        trial = Trial(self._server, self._tokens, self.plan.replicas, seed or secrets.token_hex())
        self.trials.append(trial)
        return trial

    async def _try(self, kind: Kind, boundary: int, seed: str | None = None) -> Trial:
        trial = self._new_trial(seed)
        await kind.prepare(trial, boundary, self.block_size)
        await trial.ask_warm(kind)
        return trial

    async def _measure_noise(self, references: list[Reply]) -> None:
        moved = [token_ids(cold.answer[:-1])[:1] for cold in references]
        prompts = [cold.request.prompt + one for cold, one in zip(references, moved, strict=True)]
        replies = await self._send_unrelated(prompts)
        self.cold_pairs = list(zip(references, replies, strict=True))
        distances = sorted(
            distance(first.answer[len(token) :], second.answer)
            for (first, second), token in zip(self.cold_pairs, moved, strict=True)
            if second.answer
        )
        if distances:
            self.noise = distances[int(_NOISE_QUANTILE * (len(distances) - 1))]

    async def _measure_signal(self, references: list[Reply]) -> None:
        """Shows that a wrong hit would stand out from the noise, with this model."""
        text = self._new_trial().text
        chosen = [cold for cold in references if len(cold.request.prompt) > _DECOY_KEEPS + 1]
        chosen = chosen[:: max(1, len(chosen) // NUM_DECOYS)][:NUM_DECOYS]
        prompts = [cold.request.prompt for cold in chosen]
        decoys = await self._send_unrelated(
            [text(len(prompt) - _DECOY_KEEPS) + prompt[-_DECOY_KEEPS:] for prompt in prompts]
        )
        pairs = zip(chosen, decoys, strict=True)
        if distances := [distance(a.answer, b.answer) for a, b in pairs if b.answer]:
            self.signal = median(distances)

    async def _send_unrelated(self, prompts: list[list[int]]) -> list[Reply]:
        replies = await self._server.send([Request(prompt) for prompt in prompts])
        self._keep_failures(replies)
        return replies

    def _keep_failures(self, replies: list[Reply]) -> None:
        for reply in replies:
            if reply.failure:
                self._new_trial().steps.append([reply])

    async def _evict(self) -> None:
        plan, text = self.plan, self._new_trial().text
        # A batch at a time, because all of these prompts may not fit in memory.
        for sent in range(0, plan.num_fillers, plan.concurrency):
            count = min(plan.concurrency, plan.num_fillers - sent)
            fillers = [Request(text(plan.longest), tokens=1) for _ in range(count)]
            self._keep_failures(await self._server.send(fillers))

    async def _ask_all_again(self, trials: list[Trial]) -> None:
        kind = AFTER_EVICTION if self.plan.evict_tokens else AT_THE_END
        requests = [
            Request(cold.request.prompt, trial.salt)
            for trial in trials
            for cold in trial.references
        ]
        for _ in range(self.plan.replicas):
            replies = iter(await self._server.send(requests))
            for trial in trials:
                trial.steps.append(list(itertools.islice(replies, len(trial.references))))
                trial.compare(kind, trial.steps[-1])
