"""The oracle for a wrong answer: the log-probabilities of the same prompt, alone and uncached.

Tokens alone would hide many faults, because a model often picks the same ones on a wrong cache.
"""

import pytest

TOKENS = 4


def cold_answers(driver, prompts, tokens=TOKENS):
    """Call this on an idle engine. Its prefix cache is empty afterwards."""
    answers = []
    for prompt in prompts:
        name = f"cold {len(driver.outputs)}"
        # The salt keeps a connector from loading these blocks for anyone else.
        driver.add(name, prompt, tokens, salt=name, logprobs=0)
        driver.finish()
        answers.append(driver.answer(name))
    assert driver.llm.reset_prefix_cache()
    return answers


def like(cold, host):
    """What `Driver.answer` must equal, for each of the cold answers."""
    tolerance = 0.02 if host.has_gpu else 1e-3
    return [(tokens, pytest.approx(logprobs, abs=tolerance)) for tokens, logprobs in cold]
