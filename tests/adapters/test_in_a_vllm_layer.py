"""The manual's example, inside a real layer's opaque op, with the plugin off."""

import re

import pytest

from tests.engines import scenarios
from tests.engines.cache_checker import CacheChecker
from tests.engines.host import ROOT
from tests.engines.releases import FULL_GRAPHS

MODEL = "mamba2_hybrid"
PROMPTS = [[9, 10], [7], [8]]
# Three rows at the most, so that a graph for four has a row of padding.
ARRIVALS = [(step, prompt, scenarios.ANSWER_TOKENS) for step, prompt in enumerate(PROMPTS)]


def answers_of_a_layer_that_decodes_prompts(model, options, with_example):
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.v1.attention.backends import mamba_attn

    manual = (ROOT / "docs" / "library.md").read_text()
    (example,) = re.findall(r"```python\n(from vllm\..*?)```", manual, re.DOTALL)
    exec(example, names := {})
    inside_op, split = MambaMixer2.conv_ssm_forward, mamba_attn.split_decodes_and_prefills

    def clear_first(layer, *args, **kwargs):
        names["clear_new_rows"](layer)
        return inside_op(layer, *args, **kwargs)

    def split_by_length_alone(*args, **kwargs):
        return split(*args, **kwargs | {"treat_short_extends_as_decodes": True})

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(mamba_attn, "split_decodes_and_prefills", split_by_length_alone)
        if with_example:
            patches.setattr(MambaMixer2, "conv_ssm_forward", clear_first)
        with scenarios.engine(model, options) as llm:
            # Finite, since the interpreter cannot sample from NaN.
            CacheChecker(llm).poison(0x42)
            return scenarios.answers_of(scenarios.generate_staggered(llm, ARRIVALS))


@pytest.mark.parametrize("with_example", [True, False])
def test_the_example_keeps_poison_from_a_decode_kernel(host, with_example):
    options = host.engine_defaults | {"enable_prefix_caching": False}
    if host.has_gpu:
        options |= FULL_GRAPHS
    answers = host.run(
        answers_of_a_layer_that_decodes_prompts,
        *(host.model(MODEL), options, with_example),
        environment={"KVSCRUB_MODE": "off"},
    )
    right = host.transformers_answers(MODEL, PROMPTS)
    is_right = [answer == expected for answer, expected in zip(answers, right, strict=True)]
    assert is_right == [True, with_example, with_example]
