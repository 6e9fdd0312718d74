"""The trials of `KVSCRUB_ON_NAN`: what the requests after a NaN get, and those next to one."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from kvscrub.commands.check import worker_faults
from kvscrub.commands.check.answers import (
    ENDED_WITH_ERROR,
    Answer,
    AnswerComparer,
    distance,
    is_finite,
)
from kvscrub.commands.check.check_engine import CheckEngine, Reply
from kvscrub.commands.check.prompts import Prompts
from kvscrub.commands.check.trial import (
    NO_HIT,
    NO_NAN,
    FeatureFailedError,
    NotMeasuredError,
    serve_tenant,
    why_no_prompt_hits,
)
from kvscrub.plugin.frontend.status import status
from kvscrub.plugin.patching import replaced
from kvscrub.plugin.settings import OnNan

_STEPS_TO_FAIL = 6
"""Enough for a NaN and its recomputation, each with a step in flight behind it."""
_SMALLEST_HARM = 0.05
_ROUNDING_ERRORS = 64


class RecoveryTrials:
    """Damages a cached prefix, sends a longer prompt that hits it, and sends that prompt again.

    The longer prompt computes new blocks and recurrent states from the damaged ones. A recovery
    that leaves any of those in the prefix cache gives the repeated prompt a wrong answer.
    """

    def __init__(self, engine: CheckEngine, prompts: Prompts, on_nan: OnNan, noise: float) -> None:
        self._engine = engine
        self._on_nan = on_nan
        length = engine.shortest_prompt_that_hits + engine.tokens_per_hit
        self._prompt = prompts.new(length)
        self._prefix = self._prompt[: engine.shortest_prompt_that_hits]
        self._why_no_hit = why_no_prompt_hits(engine, prompts, length)
        # A hit changes the rounding, so an answer is compared with one that was computed alike.
        self._comparer = AnswerComparer[bool](self._clean_answer)
        self._comparer.noise = noise

    def try_visible_nan(self) -> str:
        return self._try_recovery(is_hidden=False)

    def try_hidden_nan(self) -> str:
        for worker in status(self._engine.llm):
            searched, _, layers = worker["details"].get("nan_search", "0 of 0").split()[:3]
            if searched != layers:
                raise NotMeasuredError(
                    f"kvscrub searches only {searched} of this engine's {layers} attention layers "
                    "for a NaN, so it does not promise to find one that attention hides"
                )
        return self._try_recovery(is_hidden=True)

    def _try_recovery(self, is_hidden: bool) -> str:
        if self._why_no_hit:
            raise NotMeasuredError(self._why_no_hit)
        if not self._engine.is_poison_nan:
            raise NotMeasuredError(NO_NAN)
        handled_before = self._count_nan_requests()
        runs = [self._damage_then_repeat(is_hidden)]

        def is_wrong(position: int) -> bool:
            """If an answer differs, the comparer asks for more runs to rule out noise."""
            has_hit = position > 0 and runs[0][position].cached_tokens > 0
            self._comparer.ensure_reference(has_hit)
            more_runs = iter(lambda: self._damage_then_repeat(is_hidden), None)
            answers = (run[position].answer for run in itertools.chain(runs, more_runs))
            return self._comparer.is_changed(has_hit, answers.__next__)

        first = runs[0][0].answer
        if first is not ENDED_WITH_ERROR or self._on_nan is OnNan.RECOVER:
            if is_wrong(0):
                raise FeatureFailedError(f"the request that hit the NaN got {_describe(first)}")
            if self._count_nan_requests() == handled_before:
                raise NotMeasuredError("the NaN in the cache had no effect on the request")
            if self._on_nan is OnNan.ABORT:
                raise FeatureFailedError("the request that hit the NaN did not end with an error")
        for position, reply in enumerate(runs[0][1:], 1):
            if is_wrong(position):
                raise FeatureFailedError(
                    f"after the NaN was handled, the same prompt got {_describe(reply.answer)}"
                )
        return "after the NaN was handled, the same prompt got the clean answer"

    def _damage_then_repeat(self, is_hidden: bool) -> list[Reply]:
        """Return the reply of the request that hit the NaN, and those of its repeats."""
        engine = self._engine
        engine.zero_cache()
        engine.zero_null_block()
        tenant = serve_tenant(engine, self._prefix)
        damaged = engine.cached_among(tenant.blocks)
        if is_hidden and not (damaged := engine.attention_among(damaged)):
            raise NotMeasuredError("the prefix cache kept no attention block")
        engine.poison_blocks(damaged)

        def send() -> Reply:
            # Any other order could reuse, and so evict, a bad block that was left in the cache.
            return engine.run_request(self._prompt, "as in a server", tenant.salt)

        with self._hiding_nans() if is_hidden else nullcontext():
            first = send()
        if not first.has_hit:
            raise NotMeasuredError(NO_HIT)
        handled = self._count_nan_requests()
        # After an abort, the first repeat fills the prefix cache again, and the second hits it.
        repeats = [send() for _ in range(2 if self._on_nan is OnNan.ABORT else 1)]
        if self._count_nan_requests() > handled:
            raise FeatureFailedError("after the NaN was handled, the same prompt met a NaN again")
        return [first, *repeats]

    @contextmanager
    def _hiding_nans(self) -> Iterator[None]:
        llm = self._engine.llm
        llm.collective_rpc(worker_faults.hide_nans_in_attention)
        yield
        if not any(llm.collective_rpc(worker_faults.stop_hiding_nans)):
            raise NotMeasuredError(
                "the check cannot make attention hide a NaN here, as in a prefill's CUDA graph"
            )

    def _clean_answer(self, has_hit: bool) -> Answer:
        engine = self._engine
        engine.zero_cache()
        salt = serve_tenant(engine, self._prompt).salt if has_hit else None
        reply = engine.run_request(self._prompt, "as in a server", salt)
        if has_hit and not reply.cached_tokens:
            raise NotMeasuredError(NO_HIT)
        return reply.answer

    def _count_nan_requests(self) -> int:
        return sum(status(self._engine.llm)[0]["nan_requests"].values())


def try_failing_neighbour(engine: CheckEngine, prompts: Prompts, noise: float) -> str:
    """Have one request fail on its own NaN, in a step that sends another log-probabilities."""
    if engine.is_pooling:
        raise NotMeasuredError("a pooling model is sent no log-probabilities")
    prompt = prompts.new(2)
    drafts = getattr(engine.config.speculative_config, "num_speculative_tokens", 0)
    tokens = min(_STEPS_TO_FAIL * (1 + drafts), prompts.longest)
    engine.zero_cache()
    engine.zero_null_block()
    (alone,) = engine.generate_together([prompt], tokens)
    used = {*prompt, *(token for token, _ in alone)}
    bad_token = next(token for token in prompts.tokens if token not in used)

    engine.llm.collective_rpc(worker_faults.give_token_a_nan, args=(bad_token,))
    with _noting_shared_steps(engine.scheduler) as shared_steps:
        answer, failed = engine.generate_together([prompt, (bad_token, *prompt)], tokens)
    engine.llm.collective_rpc(worker_faults.restore_token)

    # A batch of two rounds differently from a batch of one.
    rounding = _ROUNDING_ERRORS * torch.finfo(engine.config.model_config.dtype).eps
    is_close = (
        is_finite(answer) and distance(answer, alone) <= max(_SMALLEST_HARM, rounding) + noise
    )
    if not is_close or len(answer) != len(alone):
        raise FeatureFailedError(f"the request next to one with a NaN got {_describe(answer)}")
    if failed is not ENDED_WITH_ERROR:
        if is_finite(failed):
            raise NotMeasuredError("a NaN in a token's embedding did not make its request fail")
        raise FeatureFailedError("the request with a NaN got NaN, and no error")
    if not shared_steps:
        raise NotMeasuredError("the two requests did not share the step in which one failed")
    return "a request kept its answer and log-probabilities in the step in which another failed"


@contextmanager
def _noting_shared_steps(scheduler: Any) -> Iterator[list[object]]:
    """Yield a list of the steps that gave one request an error and another a token."""
    from vllm.v1.engine import FinishReason

    update, steps = scheduler.update_from_output, []

    def update_and_note(step: object, *args: Any, **kwargs: Any) -> Any:
        by_client = update(step, *args, **kwargs)
        outputs = [output for sent in by_client.values() for output in sent.outputs]
        has_error = any(output.finish_reason == FinishReason.ERROR for output in outputs)
        if has_error and any(output.new_token_ids for output in outputs):
            steps.append(step)
        return by_client

    with replaced(scheduler, "update_from_output", update_and_note):
        yield steps


def _describe(answer: Answer) -> str:
    if answer is ENDED_WITH_ERROR:
        return "an error"
    return "a wrong answer" if is_finite(answer) else "NaN"
