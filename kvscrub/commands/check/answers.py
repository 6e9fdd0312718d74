"""Telling an answer that the cache changed from one that the engine varies by itself."""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Generic, Literal, TypeVar

from kvscrub.adapters.errors import InvalidValueError

Answer = tuple[tuple[int, float], ...]
"""Each greedy token with its log-probability, or each index of a pooled output with its value."""
Verdict = Literal["right", "wrong", "NaN", "error"]
"""What a request gets whose blocks were damaged."""
Prompt = TypeVar("Prompt", bound=Hashable)

ANSWER_TOKENS = 3
ENDED_WITH_ERROR: Answer = ((-1, math.nan),)
"""Stands for the answer to a request that the engine has ended with an error."""

_RUNS_TO_CONFIRM = 4
_NOISE_MARGIN = 3


class AnswerComparer(Generic[Prompt]):
    """Compares answers on a dirty cache with the same engine's answers on a zeroed one."""

    def __init__(self, answer_on_zeroed_cache: Callable[[Prompt], Answer]) -> None:
        self._answer_on_zeroed_cache = answer_on_zeroed_cache
        self._references: dict[Prompt, list[Answer]] = {}
        self.noise = 0.0
        """The largest distance seen between two answers to one prompt on a zeroed cache."""

    def take_reference(self, prompt: Prompt) -> None:
        answer = self._answer_on_zeroed_cache(prompt)
        if not is_finite(answer):
            raise InvalidValueError(
                "the engine answers with NaN or infinity even on a zeroed cache, so its answers "
                "cannot be compared; try another --dtype"
            )
        references = self._references.setdefault(prompt, [])
        self.noise = max([self.noise, *(distance(answer, other) for other in references)])
        references.append(answer)

    def ensure_reference(self, prompt: Prompt) -> None:
        if prompt not in self._references:
            self.take_reference(prompt)

    def is_changed(self, prompt: Prompt, answer_on_dirty_cache: Callable[[], Answer]) -> bool:
        """True for a non-finite answer, or for one that differs by more than noise in every run.

        Each repeat comes with a new reference, which gives rare noise the same chance to show.
        """
        answers: list[Answer] = []
        for run in itertools.count(1):
            answers.append(answer_on_dirty_cache())
            if not is_finite(answers[-1]):
                break
            pairs = itertools.product(answers, self._references[prompt])
            if min(itertools.starmap(distance, pairs)) <= _NOISE_MARGIN * self.noise:
                return False
            if run == _RUNS_TO_CONFIRM:
                break
            self.take_reference(prompt)
        return True

    def judge(self, prompt: Prompt, answer_on_damaged_cache: Callable[[], Answer]) -> Verdict:
        answers: list[Answer] = []

        def answer() -> Answer:
            answers.append(answer_on_damaged_cache())
            return answers[-1]

        self.take_reference(prompt)
        if not self.is_changed(prompt, answer):
            return "right"
        if is_finite(answers[0]):
            return "wrong"
        return "error" if answers[0] is ENDED_WITH_ERROR else "NaN"


def distance(first: Answer, second: Answer) -> float:
    """The largest gap in log-probability, up to and including the first token that differs.

    So noise that tips a near tie counts as small, although all later tokens then differ.
    """
    largest = 0.0
    for (token, logprob), (other_token, other_logprob) in zip(first, second, strict=False):
        largest = max(largest, abs(logprob - other_logprob))
        if token != other_token:
            return max(largest, math.ulp(1.0))
    return largest


def is_finite(answer: Answer) -> bool:
    return all(math.isfinite(logprob) for _, logprob in answer)
