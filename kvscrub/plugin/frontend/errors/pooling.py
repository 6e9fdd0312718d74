"""Gives an `LLM`'s failed pooling request an output that raises when its data is read.

Raising sooner would lose the other requests' outputs. vLLM's own stand-ins, an empty embedding and
a score of 0, can pass for answers.
"""

import copy
import functools
from collections.abc import Callable
from typing import NoReturn, Protocol, TypeAlias

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import entry_points, probes
from kvscrub.plugin.patching import wrap_method


class _Output(Protocol):
    outputs: object


_Score: TypeAlias = Callable[[object, list[_Output], int], list[_Output]]


class _MissingData:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def _raise(self) -> NoReturn:
        raise copy.copy(self._error)

    data = embedding = hidden_size = probs = num_classes = score = property(_raise)

    def __repr__(self) -> str:
        return repr(self._error)


def put_error_in(output: object, error: Exception, code: str) -> None:
    from vllm import outputs

    _let_missing_data_through()
    vars(output)["outputs"] = _MissingData(error)
    if probes.POOLING_ERROR.exists_on(output):
        vars(output)["error"] = require(outputs, "RequestError")(code=code, message=str(error))


@functools.cache
def _let_missing_data_through() -> None:
    """Patch the code that reads a whole batch's data before the caller has its outputs."""
    for output_class in (
        entry_points.EMBEDDING_OUTPUT,
        entry_points.CLASSIFICATION_OUTPUT,
        entry_points.SCORING_OUTPUT,
    ):
        entry_points.patch_class(output_class, _patch_conversion)
    if entry_points.can_lose_finish_reasons():
        for scorer, score in [
            (entry_points.BI_ENCODER_SCORES, _score_each_pair),
            (entry_points.LATE_INTERACTION_SCORES, _score_each_pair),
            (entry_points.RANKING_SCORES, _score_each_ranking),
        ]:
            patch = functools.partial(wrap_method, name="_post_process", wrapper=score)
            entry_points.patch_class(scorer, patch)


def _has_failed(output: _Output) -> bool:
    return isinstance(output.outputs, _MissingData)


def _patch_conversion(output_class: type) -> None:
    convert: Callable[[_Output], _Output] = require(output_class, "from_base")

    def from_base(request_output: _Output) -> _Output:
        if not _has_failed(request_output):
            return convert(request_output)
        converted = copy.copy(request_output)
        converted.__class__ = output_class
        return converted

    output_class.from_base = staticmethod(from_base)  # type: ignore[attr-defined]


def _score_each_pair(
    score: _Score, scorer: object, outputs: list[_Output], n_queries: int
) -> list[_Output]:
    queries, documents = outputs[:n_queries], outputs[n_queries:]
    if n_queries == 1:
        queries *= len(documents)
    return [
        next(filter(_has_failed, pair), None) or score(scorer, list(pair), 1)[0]
        for pair in zip(queries, documents, strict=False)
    ]


def _score_each_ranking(
    score: _Score, scorer: object, outputs: list[_Output], n_queries: int
) -> list[_Output]:
    """Each output has a query together with all of its documents."""
    return [
        result
        for output in outputs
        for result in ([output] if _has_failed(output) else score(scorer, [output], n_queries))
    ]
