"""The ways in which a prompt comes to hit the cache. Each trial has its own text and salt."""

import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from kvscrub.commands.live_check.answers import distance, token_ids
from kvscrub.commands.live_check.server import ANSWER_TOKENS, SALT_PREFIX, Reply, Request, Server

PAST_BOUNDARY = 9
"""The most tokens that a trial's prompt has after its block boundary."""
ABORTED_TOKENS = 8
BYSTANDER_TOKENS = 24
_LONGEST_QUOTE = 32

Steps = list[list[Reply]]
"""The requests of one step were sent together, after those of the step before had ended."""


@dataclass(frozen=True)
class Comparison:
    kind: str
    cold: Reply
    warm: Reply
    steps: Steps
    """All that the trial had sent by then."""

    @cached_property
    def distance(self) -> float:
        return distance(self.cold.answer, self.warm.answer)


class Trial:
    def __init__(self, server: Server, tokens: list[int], replicas: int, seed: str) -> None:
        self._server, self._tokens, self._replicas = server, tokens, replicas
        self._random = random.Random(seed)
        self.salt = f"{SALT_PREFIX}{self._random.getrandbits(96):024x}"
        self.steps: Steps = []
        self.references: list[Reply] = []
        self.comparisons: list[Comparison] = []

    def text(self, length: int) -> list[int]:
        """Random words, which end by quoting an earlier stretch of themselves.

        A trained model goes on quoting, so its answer depends on what the cache holds of that
        stretch. After random words alone, it answers much the same whatever came before.
        """
        quoted = min(_LONGEST_QUOTE, length * 2 // 5)
        words = self._random.choices(self._tokens[1:], k=length - 1 - quoted)
        start = self._random.randrange(max(1, len(words) - quoted - ANSWER_TOKENS))
        return [self._tokens[0], *words, *words[start : start + quoted]]

    async def send(self, *requests: Request) -> list[Reply]:
        self.steps.append(await self._server.send(requests))
        return self.steps[-1]

    async def ask_cold(self, *prompts: list[int]) -> None:
        """Call this before the trial fills the cache, in case the deployment ignores salts."""
        for prompt in prompts:
            self.references += await self.send(Request(prompt))

    async def ask_warm(self, kind: "Kind") -> None:
        requests = [Request(cold.request.prompt, self.salt) for cold in self.references]
        for _ in range(self._replicas):
            if kind.joins_a_batch and self._server.concurrency > 1:
                bystander = Request(self.text(4), None, BYSTANDER_TOKENS, "after the others")
                self.steps.append(await self._server.send_during(bystander, requests))
            else:
                await self.send(*requests)
            self.compare(kind.name, self.steps[-1][-len(requests) :])

    def compare(self, kind: str, replies: Sequence[Reply]) -> None:
        for cold, warm in zip(self.references, replies, strict=True):
            if cold.answer and warm.answer:
                self.comparisons.append(Comparison(kind, cold, warm, list(self.steps)))


async def _same_prompt(offset: int, trial: Trial, boundary: int, block: int) -> None:
    prompt = trial.text(boundary + offset)
    await trial.ask_cold(prompt)
    await trial.send(Request(prompt, trial.salt))


async def _longer_prompt(trial: Trial, boundary: int, block: int) -> None:
    prompt = trial.text(boundary + 5)
    await trial.ask_cold(prompt)
    await trial.send(Request(prompt[:boundary], trial.salt))


async def _next_turn(trial: Trial, boundary: int, block: int) -> None:
    """The last block of the hit was filled by decoding."""
    text = trial.text(boundary + 2)
    prompt, rest = text[:-ANSWER_TOKENS], text[-ANSWER_TOKENS:]
    (first,) = await trial.send(Request(prompt, trial.salt))
    await trial.ask_cold(prompt + (token_ids(first.answer)[:ANSWER_TOKENS] or rest))


async def _shared_prefix(trial: Trial, boundary: int, block: int) -> None:
    """Requests that arrive together hit blocks that one of them is still computing."""
    text = trial.text(boundary + PAST_BOUNDARY)
    await trial.ask_cold(text, text[: boundary + 1], text[: boundary + 5])
    # With `--prefix-match-unit`, an odd number of units ends inside a block.
    await trial.send(Request(text[: (boundary // 2 // block | 1) * block + 1], trial.salt))


async def _after_aborts(trial: Trial, boundary: int, block: int) -> None:
    prompt = trial.text(boundary + 5)
    await trial.ask_cold(prompt)
    await trial.send(Request(prompt, trial.salt, ABORTED_TOKENS, "at once"))
    await trial.send(Request(prompt[:-2], trial.salt, ABORTED_TOKENS, "after a token"))


async def _one_token(trial: Trial, boundary: int, block: int) -> None:
    """It hits nothing, but can be taken for a decode and continue another request's state."""
    await trial.ask_cold(trial.text(1))
    await trial.send(Request(trial.text(boundary), trial.salt))


@dataclass(frozen=True)
class Kind:
    name: str
    prepare: Callable[[Trial, int, int], Awaitable[None]]
    """Asks the prompts cold, and leaves in the cache what they are to hit."""
    num_prompts: int = 1
    num_fills: int = 1
    joins_a_batch: bool = False
    """A prompt with one token left to compute can be taken for one of a running batch's decodes."""


KINDS = (
    Kind("same prompt, one token short of a block", partial(_same_prompt, -1)),
    Kind("same prompt, whole blocks", partial(_same_prompt, 0)),
    Kind("same prompt, one token into a block", partial(_same_prompt, 1), joins_a_batch=True),
    Kind("longer prompt", _longer_prompt),
    Kind("next turn of a conversation", _next_turn),
    Kind("concurrent prompts with one prefix", _shared_prefix, num_prompts=3, joins_a_batch=True),
    Kind("after aborted requests", _after_aborts, num_fills=2),
    Kind("prompt of one token", _one_token, joins_a_batch=True),
)
