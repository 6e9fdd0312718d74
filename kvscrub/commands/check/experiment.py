"""What the check does to one engine."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kvscrub.commands.check.answers import Answer, AnswerComparer, Verdict
from kvscrub.commands.check.check_engine import CheckEngine
from kvscrub.commands.check.features import FeatureTrials
from kvscrub.commands.check.findings import Findings, Outcome, Residue
from kvscrub.commands.check.foreign_bytes import ForeignBytes
from kvscrub.commands.check.prompts import Prompt, Prompts
from kvscrub.commands.check.trial import (
    CRASHED,
    NO_FREE_BLOCK,
    NO_HIT,
    NO_NAN,
    NotMeasuredError,
    describe_crash,
    serve_tenant,
    why_no_prompt_hits,
)
from kvscrub.commands.check.worker_cache import Exposure
from kvscrub.commands.redaction import hide_secrets
from kvscrub.plugin.frontend.status import status

Row = TypeVar("Row")

# A one-token prompt looks like a decode step, which reads whatever state is in its block.
_PROMPT_LENGTHS = (1, 1, 2, 3, 9, 33)
_TRAFFIC_LENGTHS = (40, 8)
_REFERENCE_RUNS = 2


class Experiment:
    def __init__(self, llm: Any, report_progress: Callable[[str], None]) -> None:
        self._llm = llm
        self._report_progress = report_progress
        self._engine = CheckEngine(llm)
        self._comparer = AnswerComparer(self._answer_on_zeroed_cache)
        self._is_running_own_nan = False
        """Whether the request has a NaN in its own tokens or prefix. It stays set after a crash."""
        self._crash: str | None = None
        self._not_measured: dict[str, str] = {}
        self._random_prompts = Prompts(llm)
        self._prompts = [self._random_prompts.new(length) for length in _PROMPT_LENGTHS]
        self._traffic = [self._random_prompts.new(length) for length in _TRAFFIC_LENGTHS]
        length = self._engine.shortest_prompt_that_hits
        self._why_no_hit = why_no_prompt_hits(self._engine, self._random_prompts, length)

    def run(self) -> Findings:
        for prompt in self._each_prompt("on a zeroed cache"):
            # Discard the first answer, which can still depend on what the engine ran before.
            self._answer_on_zeroed_cache(prompt)
            for _ in range(_REFERENCE_RUNS):
                self._comparer.take_reference(prompt)
        after_traffic = self._measure("earlier_traffic", "after earlier traffic", self._run_traffic)
        left_free, left_cached = self._measure_residue()
        workers = status(self._llm)
        features = FeatureTrials(self._engine, workers, self._report_progress)
        features.try_erasure(left_free)
        self._report_progress("answering from blocks that hold another prompt's bytes")
        foreign = ForeignBytes(self._engine, self._comparer.noise)
        foreign_prefix = self._if_measurable("foreign_prefix", foreign.hit_cached_prefix)
        late_write = self._if_measurable("late_write", foreign.write_late)

        # NaN comes last, because it can crash an engine. That is a finding, and not a failure.
        poisoned = self._unless_crashed("poison", self._measure_with_poison)
        after_nan = self._unless_crashed("nan_request", self._measure_after_nan_request)
        nan_in_prefix = self._unless_crashed("nan_in_prefix", self._hit_prefix_with_nan)
        features.try_nan_handling(self._comparer.noise, has_crashed=self._crash is not None)
        return Findings(
            model=hide_secrets(self._llm.llm_engine.model_config.model),
            left_in_free_blocks=left_free,
            left_in_cached_blocks=left_cached,
            earlier_traffic=after_traffic,
            poison=poisoned,
            crash_under_poison=None if poisoned else self._crash,
            nan_request=after_nan,
            foreign_prefix=foreign_prefix,
            late_write=late_write,
            nan_in_prefix=nan_in_prefix,
            crash_under_nan=self._crash if self._is_running_own_nan else None,
            crash_after_nan=self._crash if poisoned and not self._is_running_own_nan else None,
            features=features.trials,
            not_measured=self._not_measured | features.not_measured,
            noise=self._comparer.noise,
            workers=workers,
        )

    def _if_measurable(self, key: str, measure: Callable[[], Row]) -> Row | None:
        """Return a row's result. If there is none, record why."""
        try:
            return measure()
        except NotMeasuredError as reason:
            self._not_measured[key] = str(reason)
            return None

    def _unless_crashed(self, key: str, measure: Callable[[], Row]) -> Row | None:
        if self._crash is None:
            try:
                return self._if_measurable(key, measure)
            except Exception as error:
                self._crash = describe_crash(error)
        self._not_measured[key] = CRASHED
        return None

    def _answer_on_zeroed_cache(self, prompt: Prompt) -> Answer:
        self._engine.zero_cache()
        return self._engine.run_request(prompt).answer

    def _run_traffic(self) -> None:
        """Run one request in the blocks that the next prompt will get, then one in other blocks.

        The second exposes an engine that goes on reading the previous request's state slot.
        """
        in_same_blocks, in_other_blocks = self._traffic
        self._engine.zero_cache()
        self._engine.run_request(in_same_blocks)
        self._engine.run_request(in_other_blocks, "last blocks")

    def _measure_residue(self) -> tuple[Residue, Residue]:
        """Return what a request leaves in its free blocks, and in those that stay cached.

        Its prompt must fill a block, and a hybrid model's can have thousands of tokens.
        """
        engine = self._engine
        self._report_progress("reading what a request leaves in its blocks")
        engine.zero_cache()
        # Its own prompts leave the other rows' the same, whatever the size of a block.
        prompt = Prompts(self._llm).new(engine.shortest_prompt_that_hits)
        blocks = serve_tenant(engine, prompt).blocks
        cached = engine.cached_among(blocks)
        free = {block_id: group for block_id, group in blocks.items() if block_id not in cached}
        left_free, left_cached = engine.residue(free), engine.residue(cached)
        if not left_free["used_bytes"]:
            self._not_measured["left_in_free_blocks"] = NO_FREE_BLOCK
        if not left_cached["used_bytes"]:
            reason = self._why_no_hit or "the prefix cache kept none of the request's blocks"
            self._not_measured["left_in_cached_blocks"] = reason
        return left_free, left_cached

    def _measure_with_poison(self) -> Outcome:
        return self._measure("poison", "with unused blocks poisoned", self._engine.poison_cache)

    def _measure_after_nan_request(self) -> Outcome:
        """Before each prompt, run a request that turns to NaN in the blocks that it will get."""
        block = self._engine.tokens_per_block
        nan_prompt = self._random_prompts.new(math.ceil(max(_TRAFFIC_LENGTHS) / block) * block - 1)
        turned_to_nan = []

        def run_nan_request() -> None:
            self._engine.zero_cache()
            # So that no NaN from the poison, or from the last such request, is counted.
            self._engine.zero_null_block()
            self._is_running_own_nan = True
            turned_to_nan.append(self._engine.run_nan_request(nan_prompt))
            self._is_running_own_nan = False

        outcome = self._measure(
            "nan_request", "after a request that turned to NaN", run_nan_request
        )
        if not all(turned_to_nan):
            raise NotMeasuredError(
                "a NaN in a token's embedding did not reach that request's output"
            )
        return outcome

    def _hit_prefix_with_nan(self) -> Verdict:
        """Cache a prompt, poison its blocks, and send it again."""
        if self._why_no_hit:
            raise NotMeasuredError(self._why_no_hit)
        if not self._engine.is_poison_nan:
            raise NotMeasuredError(NO_NAN)
        self._report_progress("answering from a cached prefix that holds NaN")
        prompt = self._random_prompts.new(self._engine.shortest_prompt_that_hits)

        def answer_from_poisoned_prefix() -> Answer:
            self._engine.zero_cache()
            salt = serve_tenant(self._engine, prompt).salt
            self._engine.poison_cache()
            self._is_running_own_nan = True
            reply = self._engine.run_request(prompt, salt=salt)
            self._is_running_own_nan = False
            if not reply.has_hit:
                raise NotMeasuredError(NO_HIT)
            return reply.answer

        self._engine.zero_null_block()
        return self._comparer.judge(prompt, answer_from_poisoned_prefix)

    def _each_prompt(self, label: str) -> Iterator[Prompt]:
        for number, prompt in enumerate(self._prompts, 1):
            self._report_progress(f"answering {label}, prompt {number} of {len(self._prompts)}")
            yield prompt

    def _measure(self, key: str, label: str, make_dirty: Callable[[], None]) -> Outcome:
        changed, total = 0, Exposure()
        for prompt in self._each_prompt(label):
            is_changed, exposure = self._try_prompt(prompt, make_dirty)
            changed += is_changed
            total += exposure
        if not total.received_bytes:
            self._not_measured[key] = "no request was seen to receive a block"
        return Outcome(
            stale_bytes=total.nonzero_bytes,
            received_bytes=total.received_bytes,
            changed_answers=changed,
            answers=len(self._prompts),
        )

    def _try_prompt(self, prompt: Prompt, make_dirty: Callable[[], None]) -> tuple[bool, Exposure]:
        exposures = []

        def answer_on_dirty_cache() -> Answer:
            make_dirty()
            reply = self._engine.run_request(prompt)
            exposures.append(reply.exposure)
            return reply.answer

        is_changed = self._comparer.is_changed(prompt, answer_on_dirty_cache)
        # The two engines may need different numbers of runs, so only the worst one counts.
        return is_changed, max(exposures, key=lambda exposure: exposure.nonzero_bytes)
