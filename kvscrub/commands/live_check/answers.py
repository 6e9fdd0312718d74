"""A greedy answer with its log-probabilities, and how far two answers are apart."""

import math
import re
from dataclasses import dataclass
from typing import Any

_TOKEN_ID = re.compile(r"token_id:(\d{1,9})")
# vLLM sends -9999 for a token that cannot occur.
_LEAST_LOGPROB = -100.0


@dataclass(frozen=True)
class Position:
    token: str
    likeliest: dict[str, float]
    """The log-probabilities of the likeliest tokens here."""


Answer = tuple[Position, ...]


class NotFiniteError(Exception):
    """JSON has no NaN, so a server sends it as `NaN` or `null`, if it answers at all."""


def read_answer(logprobs: Any) -> Answer:
    """Raises `TypeError`, `ValueError` or `LookupError` unless this is a choice's `logprobs`."""
    answer = []
    for token, likeliest in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True):
        values = dict(likeliest)
        if not values:
            raise ValueError
        if not all(value is not None and value < math.inf for value in values.values()):
            raise NotFiniteError
        answer.append(Position(str(token), {k: max(v, _LEAST_LOGPROB) for k, v in values.items()}))
    return tuple(answer)


def token_ids(answer: Answer) -> list[int]:
    """Empty if a gateway has dropped `return_tokens_as_token_ids`."""
    matches = [_TOKEN_ID.fullmatch(position.token) for position in answer]
    return [int(match[1]) for match in matches if match] if all(matches) else []


def distance(first: Answer, second: Answer) -> float:
    """The mean change of the likeliest tokens' log-probabilities, where it is largest.

    Rounding can decide between two likely tokens. So another token is no difference in itself,
    and the positions after it, which have other contexts, are not compared.
    """
    largest = 0.0
    for one, other in zip(first, second, strict=False):
        largest = max(largest, _change(one.likeliest, other.likeliest))
        if one.token != other.token:
            break
    return largest


def _change(first: dict[str, float], second: dict[str, float]) -> float:
    changes = [abs(first[token] - second[token]) for token in first.keys() & second.keys()]
    for listed, other in ((first, second), (second, first)):
        # A token that one list lacks is at most as likely there as its last entry.
        last = min(other.values())
        changes += [max(0.0, listed[token] - last) for token in listed.keys() - other.keys()]
    return sum(changes) / max(len(first), len(second))
