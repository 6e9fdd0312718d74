"""How answers are read and compared, and when differences count as a fault."""

import math

import pytest

from kvscrub.commands.live_check.answers import NotFiniteError, distance, read_answer, token_ids
from kvscrub.commands.live_check.experiment import AT_THE_END, are_faults
from kvscrub.commands.live_check.server import Reply, Request
from kvscrub.commands.live_check.trials import Comparison

TOLERANCE = 0.1


def answer(*positions):
    tokens = [max(one, key=one.get) for one in positions]
    return read_answer({"tokens": tokens, "top_logprobs": positions})


def test_a_tie_that_rounding_decides_is_no_difference():
    first = answer({"a": -1.00, "b": -1.01}, {"c": -0.1, "d": -3})
    second = answer({"a": -1.01, "b": -1.00}, {"e": -0.1, "f": -3})
    assert distance(first, second) == pytest.approx(0.01)


def test_a_token_that_only_one_answer_lists():
    first = answer({"a": -0.5, "b": -3.0})
    assert distance(first, answer({"a": -0.5, "c": -3.0})) == 0
    assert distance(first, answer({"c": -0.5, "b": -3.0})) == pytest.approx(2.5)


def test_a_later_position_counts_while_the_tokens_agree():
    same = {"a": -0.1, "b": -3.0}
    assert distance(answer(same, same), answer(same, {"a": -0.3, "b": -2.0})) == pytest.approx(0.6)


@pytest.mark.parametrize("value", [None, math.nan, math.inf])
def test_a_log_probability_that_is_no_number(value):
    with pytest.raises(NotFiniteError):
        read_answer({"tokens": ["a"], "top_logprobs": [{"a": value}]})


def test_a_token_that_cannot_occur_is_no_difference():
    assert distance(answer({"a": 0, "b": -math.inf}), answer({"a": 0, "b": -9999.0})) == 0


def test_token_ids_come_only_from_a_server_that_names_tokens_by_them():
    assert token_ids(answer({"token_id:7": 0}, {"token_id:12": 0})) == [7, 12]
    assert token_ids(answer({"token_id:7": 0}, {" the": 0})) == []


def compared(kind, text, difference):
    cold, warm = (
        Reply(Request([1], f"salt {text}"), 0, answer({"a": value})) for value in (0, -difference)
    )
    return Comparison(kind, cold, warm, [])


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        pytest.param([], False, id="none"),
        pytest.param([("a", 0, 0.39)], False, id="one text"),
        pytest.param([("a", 0, 0.41)], True, id="one text, by far"),
        pytest.param([("a", 0, 0.2)] * 5 + [(AT_THE_END, 0, 0.2)], False, id="one text, often"),
        pytest.param([("a", text, 0.2) for text in range(3)], True, id="three of one kind"),
        pytest.param([(f"{text}", text, 0.2) for text in range(4)], False, id="a few kinds"),
        pytest.param([(f"{text}", text, 0.2) for text in range(5)], True, id="a fifth of all"),
        pytest.param([(AT_THE_END, text, 0.2) for text in range(4)], False, id="a few at the end"),
    ],
)
def test_which_differences_among_24_texts_are_a_fault(differences, expected):
    sound = [compared("a", text, 0.09) for text in range(24)]
    assert are_faults(sound + [compared(*one) for one in differences], TOLERANCE) is expected
