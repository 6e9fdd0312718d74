"""vLLM's classes that turn a request's outputs into an answer, and where each is defined.

Zeroing needs none of them, so a release that has moved one still starts.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType

from kvscrub.integration.attributes import Definition, MissingHookError, Probe
from kvscrub.plugin.compat.versions import leading_numbers
from kvscrub.plugin.log import logger
from kvscrub.plugin.patching import when_imported

_ROOT = "vllm.entrypoints"
_SPEECH = f"{_ROOT}.speech_to_text"
_SCORING = Definition(f"{_ROOT}.pooling.scoring.io_processor")

CHAT: Probe[type] = Probe(
    "OpenAIServingChat", Definition(f"{_ROOT}.openai.chat_completion.serving")
)
COMPLETIONS: Probe[type] = Probe(
    "OpenAIServingCompletion", Definition(f"{_ROOT}.openai.completion.serving")
)
RESPONSES: Probe[type] = Probe(
    "OpenAIServingResponses", Definition(f"{_ROOT}.openai.responses.serving")
)
ANTHROPIC: Probe[type] = Probe("AnthropicServingMessages", Definition(f"{_ROOT}.anthropic.serving"))
COHERE: Probe[type] = Probe(
    "CohereServingChatV2", Definition(f"{_ROOT}.cohere.serving", since="0.27")
)
DECISIONS: Probe[type] = Probe(
    "ReadStrategy", Definition(f"{_ROOT}.openai.decisions.strategies", since="0.33")
)
TOKENS: Probe[type] = Probe(
    "ServingTokens",
    Definition(f"{_ROOT}.serve.disagg.serving", until="0.24"),
    Definition(f"{_ROOT}.scale_out.token_in_token_out.serving", since="0.25"),
)
TRANSCRIPTION: Probe[type] = Probe(
    "OpenAIServingTranscription", Definition(f"{_SPEECH}.transcription.serving")
)
TRANSLATION: Probe[type] = Probe(
    "OpenAIServingTranslation", Definition(f"{_SPEECH}.translation.serving")
)
REALTIME: Probe[type] = Probe("OpenAIServingRealtime", Definition(f"{_SPEECH}.realtime.serving"))

ONLINE_BEAM_SEARCH: Probe[type] = Probe(
    "BeamSearchOnlineMixin", Definition(f"{_ROOT}.generate.beam_search.online")
)
OFFLINE_BEAM_SEARCH: Probe[type] = Probe(
    "BeamSearchOfflineMixin", Definition(f"{_ROOT}.generate.beam_search.offline")
)
BEAM: Probe[type] = Probe("BeamSearchSequence", Definition(f"{_ROOT}.generate.beam_search.utils"))
LLM: Probe[type] = Probe("LLM", Definition(f"{_ROOT}.llm"))

EMBEDDING_OUTPUT: Probe[type] = Probe("EmbeddingRequestOutput", Definition("vllm.outputs"))
CLASSIFICATION_OUTPUT: Probe[type] = Probe(
    "ClassificationRequestOutput", Definition("vllm.outputs")
)
SCORING_OUTPUT: Probe[type] = Probe("ScoringRequestOutput", Definition("vllm.outputs"))
BI_ENCODER_SCORES: Probe[type] = Probe("BiEncoderIOProcessor", _SCORING)
LATE_INTERACTION_SCORES: Probe[type] = Probe("LateInteractionIOProcessor", _SCORING)
RANKING_SCORES: Probe[type] = Probe("JinaRankingIOProcessor", _SCORING)

ENGINE_GENERATE_ERROR: Probe[type] = Probe(
    "EngineGenerateError", Definition("vllm.v1.engine.exceptions")
)
GENERATION_ERROR: Probe[type[Exception]] = Probe(
    "GenerationError", Definition("vllm.exceptions", since="0.29")
)


def patch_class(entry_point: Probe[type], patch: Callable[[type], None]) -> None:
    """Call `patch` with the class when its module is imported, if this release has that module."""
    for definition in entry_point.definitions:
        with suppress(MissingHookError):
            when_imported(definition.owner, partial(_patch_or_warn, entry_point, patch))


def _patch_or_warn(
    entry_point: Probe[type], patch: Callable[[type], None], module: ModuleType
) -> None:
    try:
        if (owner := entry_point.read(module)) is None:
            raise MissingHookError(entry_point.name)
        patch(owner)
    except MissingHookError as error:
        logger.warning(
            "kvscrub: this vLLM has no %s, so a request that fails or is aborted there may not "
            "look like an error to its caller.",
            error.hook,
        )


def generation_error() -> type[Exception]:
    """Return the exception that vLLM's server answers with HTTP 500 and no traceback."""
    return (
        GENERATION_ERROR.read(import_module("vllm.exceptions"))
        or import_module(f"{_ROOT}.openai.engine.protocol").GenerationError
    )


def can_lose_finish_reasons() -> bool:
    """Whether the routes that have a finish reason can drop it, and scoring ignores an error.

    vLLM mended these one by one before 0.33, and no attribute shows which a release has mended.
    """
    import vllm

    return leading_numbers(vllm.__version__) < (0, 33)
