"""What a run sends, which is known before it sends anything."""

import argparse
import math
import secrets
from dataclasses import dataclass

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.live_check.hits import NUM_COUNTED, NUM_TIMED
from kvscrub.commands.live_check.options import SHORTEST_PROMPT
from kvscrub.commands.live_check.server import NUM_TEXTS, Model
from kvscrub.commands.live_check.trials import ABORTED_TOKENS, KINDS, PAST_BOUNDARY, Kind

NUM_DECOYS = 5
NUM_RETRIALS = 3


@dataclass(frozen=True)
class Plan:
    model: str
    longest: int
    replicas: int
    rounds: int
    concurrency: int
    evict_tokens: int
    block_size: int | None
    seed: int

    @classmethod
    def of(cls, options: argparse.Namespace, model: Model) -> "Plan":
        longest = options.max_prompt_tokens
        if model.context:
            longest = min(longest, model.context - ABORTED_TOKENS)
        needed = max(SHORTEST_PROMPT, (options.block_size or 0) + PAST_BOUNDARY + 1)
        if longest < needed:
            raise InvalidValueError(
                f"the check needs prompts of {needed} tokens, but --max-prompt-tokens and the "
                f"model's context allow only {longest}"
            )
        return cls(
            model.name,
            longest,
            options.replicas,
            options.rounds,
            options.concurrency,
            options.evict_tokens,
            options.block_size,
            secrets.randbelow(10**9) if options.seed is None else options.seed,
        )

    @property
    def assumed_block_size(self) -> int:
        """Its boundaries are those of every smaller power of two, and of LMCache's chunks."""
        return min(256, 1 << (self._room.bit_length() - 1))

    @property
    def _room(self) -> int:
        # A cold run that measures the noise has one token more.
        return self.longest - PAST_BOUNDARY - 1

    def boundaries(self, block: int) -> list[int]:
        """The block boundary of each round. They grow by one factor, up to the longest prompt."""
        room = self._room
        powers = ((room // block) ** (step / self.rounds) for step in range(1, self.rounds + 1))
        return [max(1, round(blocks)) * min(block, room) for blocks in powers]

    @property
    def num_fillers(self) -> int:
        return math.ceil(self.evict_tokens / self.longest)

    @property
    def num_timing_requests(self) -> int:
        return NUM_TIMED * (1 + 3 * self.replicas)

    def num_requests_of(self, kind: Kind) -> int:
        warm = (kind.num_prompts + kind.joins_a_batch) * self.replicas
        return kind.num_prompts + kind.num_fills + warm

    @property
    def usual_requests(self) -> int:
        """Without the timed probes, and without the trials that are repeated to confirm a fault."""
        # Each prompt is sent once more cold for the noise, and once more warm at the end.
        again = sum(kind.num_prompts for kind in KINDS) * (1 + self.replicas)
        each_round = sum(map(self.num_requests_of, KINDS)) + again
        probes = NUM_TEXTS + NUM_COUNTED * (1 + 2 * self.replicas) + NUM_DECOYS
        return probes + self.rounds * each_round + self.num_fillers

    @property
    def most_requests(self) -> int:
        retrials = NUM_RETRIALS * sum(map(self.num_requests_of, KINDS))
        return self.usual_requests + self.num_timing_requests + retrials
