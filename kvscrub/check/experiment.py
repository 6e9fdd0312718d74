"""What the check does to one engine."""

import random
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kvscrub.check.answers import Answer, Judge
from kvscrub.check.findings import Findings, Outcome
from kvscrub.check.probe import Exposure
from kvscrub.check.rig import Rig
from kvscrub.plugin.frontend.status import status

Prompt = tuple[int, ...]

# A one-token prompt looks like a decode step, which reads whatever state is in its block.
_PROMPT_LENGTHS = (1, 1, 2, 3, 9, 33)
_TRAFFIC_LENGTHS = (40, 8)
_REFERENCE_RUNS = 2


class Experiment:
    def __init__(self, llm: Any, report_progress: Callable[[str], None]) -> None:
        self._llm = llm
        self._report_progress = report_progress
        self._rig = Rig(llm)
        self._judge = Judge(self._answer_when_wiped)
        vocabulary_size = llm.llm_engine.model_config.get_vocab_size()
        # Special tokens, such as image placeholders, sit at the ends of a vocabulary.
        draw = partial(random.Random(0).choices, range(vocabulary_size // 8, vocabulary_size // 2))
        self._prompts = [tuple(draw(k=length)) for length in _PROMPT_LENGTHS]
        self._traffic = [tuple(draw(k=length)) for length in _TRAFFIC_LENGTHS]

    def run(self) -> Findings:
        for prompt in self._each_prompt("on a wiped cache"):
            # Discarded, since it can still depend on what the engine ran before.
            self._answer_when_wiped(prompt)
            for _ in range(_REFERENCE_RUNS):
                self._judge.take_reference(prompt)
        after_traffic = self._measure("after earlier traffic", self._run_traffic)
        left_free, left_cached = self._rig.residue(cached=False), self._rig.residue(cached=True)
        workers = status(self._llm)

        # Last, because NaN can bring an engine down. That is a finding, not the check's failure.
        poisoned, crash = None, None
        try:
            poisoned = self._measure("with unused blocks poisoned", self._rig.poison)
        except Exception as error:
            crash = traceback.format_exception_only(error)[0].splitlines()[0]
        return Findings(
            model=self._llm.llm_engine.model_config.model,
            left_in_free_blocks=left_free,
            left_in_cached_blocks=left_cached,
            earlier_traffic=after_traffic,
            poison=poisoned,
            crash_under_poison=crash,
            noise=self._judge.noise,
            workers=workers,
        )

    def _answer_when_wiped(self, prompt: Prompt) -> Answer:
        self._rig.wipe()
        answer, _ = self._rig.ask(prompt)
        return answer

    def _run_traffic(self) -> None:
        """One request leaves data in the prompt's blocks, and the last one in other blocks.

        An engine that goes on reading the last request's slot must not find the prompt's own.
        """
        in_same_blocks, in_other_blocks = self._traffic
        self._rig.wipe()
        self._rig.ask(in_same_blocks)
        self._rig.ask(in_other_blocks, elsewhere=True)

    def _each_prompt(self, label: str) -> Iterator[Prompt]:
        for number, prompt in enumerate(self._prompts, 1):
            self._report_progress(f"answering {label}, prompt {number} of {len(self._prompts)}")
            yield prompt

    def _measure(self, label: str, disturb: Callable[[], None]) -> Outcome:
        changed, total = 0, Exposure()
        for prompt in self._each_prompt(label):
            is_changed, exposure = self._try_prompt(prompt, disturb)
            changed += is_changed
            total += exposure
        return Outcome(
            stale_bytes=total.nonzero_bytes,
            received_bytes=total.received_bytes,
            changed_answers=changed,
            answers=len(self._prompts),
        )

    def _try_prompt(self, prompt: Prompt, disturb: Callable[[], None]) -> tuple[bool, Exposure]:
        exposures = []

        def answer_when_disturbed() -> Answer:
            disturb()
            answer, exposure = self._rig.ask(prompt)
            exposures.append(exposure)
            return answer

        is_changed = self._judge.is_changed(prompt, answer_when_disturbed)
        # The two engines may need different numbers of runs, so only the worst one counts.
        return is_changed, max(exposures, key=lambda exposure: exposure.nonzero_bytes)
