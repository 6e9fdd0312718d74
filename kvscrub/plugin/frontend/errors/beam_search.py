"""Ends a beam search with an error if one of its requests fails or is aborted.

vLLM sends a request for each beam and token, and reads log-probabilities that such a one lacks.
"""

import copy
from collections.abc import AsyncGenerator, Callable, Sequence
from contextvars import ContextVar
from typing import Protocol

from kvscrub.integration.attributes import require
from kvscrub.plugin.frontend.errors.clients import RequestOutput, use_checked_client
from kvscrub.plugin.frontend.errors.series import run_as_series
from kvscrub.plugin.patching import replaced, wrap_method


class _Beam(Protocol):
    orig_prompt: object
    text: str | None
    finish_reason: str | None
    stop_reason: int | str | None


class _BeamSearchOutput(Protocol):
    sequences: list[_Beam]


_SENT_BEAMS: ContextVar[list[_Beam] | None] = ContextVar("sent_beams", default=None)
"""The beams of the step that an `LLM` is running, in the order of their requests."""


def raise_in_server(mixin: type) -> None:
    def search(
        original: Callable[..., AsyncGenerator[object, None]],
        route: object,
        *args: object,
        **kw: object,
    ) -> object:
        # A copy, because the route's other requests keep their finish reasons.
        route = copy.copy(route)
        use_checked_client(route)
        return run_as_series(original, route, *args, **kw)

    wrap_method(mixin, "beam_search", search)


def note_sent_beams(beam_class: type) -> None:
    """vLLM gives the engine only a beam's tokens, which two prompts' beams can share."""

    def get_prompt(original: Callable[[_Beam], object], beam: _Beam) -> object:
        if (sent := _SENT_BEAMS.get()) is not None:
            sent.append(beam)
        return original(beam)

    wrap_method(beam_class, "get_prompt", get_prompt)


def keep_sound_prompts(mixin: type) -> None:
    require(mixin, "_preprocess_cmpl")
    require(mixin, "_render_and_run_requests")
    wrap_method(mixin, "beam_search", _search)


def _search(
    original: Callable[..., list[_BeamSearchOutput]], llm: object, *args: object, **kwargs: object
) -> list[_BeamSearchOutput]:
    search = _Search(llm)
    with (
        replaced(llm, "_preprocess_cmpl", search.preprocess),
        replaced(llm, "_render_and_run_requests", search.run_step),
    ):
        results = original(llm, *args, **kwargs)
    for prompt, result in zip(search.prompts, results, strict=False):
        if beam := search.failed_beams.get(id(prompt)):
            # Its other beams are not the best ones, since the failed beam could have been better.
            result.sequences = [beam]
    return results


class _Search:
    """Watches one call of `LLM.beam_search`."""

    def __init__(self, llm: object) -> None:
        self._preprocess: Callable[..., Sequence[object]] = require(llm, "_preprocess_cmpl")
        self._run: Callable[..., list[RequestOutput]] = require(llm, "_render_and_run_requests")
        self.prompts: list[object] = []
        self.failed_beams: dict[int, _Beam] = {}
        """By the identity of their prompts."""

    def preprocess(self, *args: object, **kwargs: object) -> Sequence[object]:
        prompts = self._preprocess(*args, **kwargs)
        self.prompts += prompts
        return prompts

    def run_step(self, *args: object, **kwargs: object) -> list[RequestOutput]:
        beams: list[_Beam] = []
        token = _SENT_BEAMS.set(beams)
        try:
            outputs = self._run(*args, **kwargs)
        finally:
            _SENT_BEAMS.reset(token)
        completions = [(beam, one.outputs[0]) for beam, one in zip(beams, outputs, strict=False)]
        for beam, completion in completions:
            if completion.finish_reason == "error":
                beam.text, beam.finish_reason = "", "error"
                beam.stop_reason = completion.stop_reason
                self.failed_beams[id(beam.orig_prompt)] = beam
        for beam, completion in completions:
            if id(beam.orig_prompt) in self.failed_beams:
                # vLLM drops a beam whose output has None here.
                completion.logprobs = None
        return outputs
