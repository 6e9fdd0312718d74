"""A leak is reported, and an engine's own noise is not."""

import math
import random

import pytest

from kvscrub import KVScrubError
from kvscrub.commands.check.answers import AnswerComparer

PROMPTS = range(6)


def answer(shift=0.0, tokens=(1, 2, 3)):
    return tuple((token, -1.0 + shift) for token in tokens)


def count_changed(when_wiped, when_disturbed):
    comparer = AnswerComparer(lambda prompt: when_wiped())
    for prompt in [*PROMPTS, *PROMPTS]:
        comparer.take_reference(prompt)
    return sum(comparer.is_changed(prompt, when_disturbed) for prompt in PROMPTS)


@pytest.mark.parametrize(
    ("disturbed", "changed"),
    [(answer(), 0), (answer(1e-6), 6), (answer(tokens=(1, 9, 9)), 6), (answer(math.nan), 6)],
)
def test_on_an_exact_engine_any_lasting_difference_counts(disturbed, changed):
    assert count_changed(answer, lambda: disturbed) == changed


def gaussian(generator):
    return answer(generator.gauss(0, 0.01))


def one_of_two_kernels(generator):
    return answer(generator.choice([0, 0.01]))


def rare_glitch(generator):
    return answer(0.01 * (generator.random() < 0.05))


def tipped_tie(generator):
    """After the tie, the two continuations have nothing in common."""
    tipped = ((1, -1.0), (7, -1.001), (8, -4.0))
    return generator.choice([answer(), tipped])


@pytest.mark.parametrize("noisy", [gaussian, one_of_two_kernels, rare_glitch, tipped_tie])
def test_noise_is_not_a_leak_and_does_not_hide_one(noisy):
    generator = random.Random(0)

    def leaking():
        return tuple((token, logprob - 0.5) for token, logprob in noisy(generator))

    for _ in range(100):
        assert count_changed(lambda: noisy(generator), lambda: noisy(generator)) == 0
        assert count_changed(lambda: noisy(generator), leaking) == 6


def test_one_nan_counts_although_it_does_not_repeat():
    answers = iter([answer(math.nan)])
    assert count_changed(answer, lambda: next(answers, answer())) == 1


def test_an_engine_that_is_always_nan_cannot_pass():
    with pytest.raises(KVScrubError, match="even on a zeroed cache"):
        count_changed(lambda: answer(math.nan), answer)
