"""What the check does to one engine."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

from kvscrub.check.answers import Answer, Judge
from kvscrub.check.findings import Findings, Outcome
from kvscrub.check.probe import Exposure
from kvscrub.check.rig import Rig
from kvscrub.plugin.status import status

Prompt = tuple[int, ...]

# A one-token prompt looks like a decode step, which reads whatever state is in its block.
_PROMPT_LENGTHS = (1, 1, 2, 3, 9, 33)
_TRAFFIC_LENGTHS = (24, 40)
_REFERENCE_RUNS = 2


def run_experiment(llm: Any, report_progress: Callable[[str], None]) -> Findings:
    rig = Rig(llm)
    vocabulary_size = llm.llm_engine.model_config.get_vocab_size()
    generator = random.Random(0)
    prompts = [_random_prompt(generator, vocabulary_size, n) for n in _PROMPT_LENGTHS]
    traffic = [_random_prompt(generator, vocabulary_size, n) for n in _TRAFFIC_LENGTHS]

    def answer_when_wiped(prompt: Prompt) -> Answer:
        rig.wipe()
        (answer,), _ = rig.ask([prompt])
        return answer

    def run_traffic() -> None:
        rig.wipe()
        rig.ask(traffic)

    judge = Judge(answer_when_wiped)
    for run in range(1, _REFERENCE_RUNS + 1):
        report_progress(f"answering on a wiped cache, run {run} of {_REFERENCE_RUNS}")
        for prompt in prompts:
            judge.take_reference(prompt)

    def measure(label: str, disturb: Callable[[], None]) -> Outcome:
        worst_runs: dict[Prompt, Exposure] = {}

        def answer_when_disturbed(prompt: Prompt) -> Answer:
            disturb()
            (answer,), exposure = rig.ask([prompt])
            # Repeats differ between the engines, so count only the worst run of each prompt.
            seen = worst_runs.setdefault(prompt, exposure)
            worst_runs[prompt] = max(seen, exposure, key=lambda run: run.nonzero_bytes)
            return answer

        changed = 0
        for number, prompt in enumerate(prompts, 1):
            report_progress(f"answering {label}, prompt {number} of {len(prompts)}")
            changed += judge.is_changed(prompt, partial(answer_when_disturbed, prompt))
        total = sum(worst_runs.values(), Exposure())
        return Outcome(
            stale_bytes=total.nonzero_bytes,
            received_bytes=total.received_bytes,
            changed_answers=changed,
            answers=len(prompts),
        )

    return Findings(
        earlier_traffic=measure("after earlier traffic", run_traffic),
        poison=measure("with unused blocks poisoned", rig.poison),
        noise=judge.noise,
        workers=status(llm),
    )


def _random_prompt(generator: random.Random, vocabulary_size: int, length: int) -> Prompt:
    # Special tokens, such as image placeholders, sit at the ends of a vocabulary.
    ordinary_tokens = range(vocabulary_size // 8, vocabulary_size // 2)
    return tuple(generator.choices(ordinary_tokens, k=length))
