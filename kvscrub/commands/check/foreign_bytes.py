"""The rows for blocks that hold another prompt's bytes, which are all ordinary numbers."""

from kvscrub.commands.check.answers import ANSWER_TOKENS, Answer, AnswerComparer, Verdict
from kvscrub.commands.check.check_engine import CheckEngine
from kvscrub.commands.check.prompts import Prompts
from kvscrub.commands.check.trial import (
    NO_HIT,
    NotMeasuredError,
    serve_tenant,
    why_no_prompt_fits,
    why_no_prompt_hits,
)

_TOKENS_BEFORE_WRITE = 2
# The step in flight at the write has read the blocks already.
_LONG_ANSWER_TOKENS = _TOKENS_BEFORE_WRITE + 2


class ForeignBytes:
    """Saves the blocks of one prompt, and writes them back when they belong to another.

    The check gives every request the same blocks, so the bytes are those of the same positions.
    """

    def __init__(self, engine: CheckEngine, noise: float) -> None:
        self._engine, self._prompts = engine, Prompts(engine.llm)
        self._length = engine.shortest_prompt_that_hits
        other_prompt, self._prompt = (self._prompts.new(self._length) for _ in range(2))
        self._comparer = AnswerComparer[int](self._cold_answer)
        self._comparer.noise = noise
        engine.zero_cache()
        engine.save_blocks(serve_tenant(engine, other_prompt).blocks)

    def hit_cached_prefix(self) -> Verdict:
        """Cache the prompt, replace its blocks, and send it again."""
        if reason := why_no_prompt_hits(self._engine, self._prompts, self._length):
            raise NotMeasuredError(reason)
        return self._comparer.judge(ANSWER_TOKENS, self._answer_from_replaced_prefix)

    def write_late(self) -> Verdict:
        """Replace the request's first block while it decodes, as a transfer that is late does."""
        if self._engine.is_pooling:
            raise NotMeasuredError("a pooling request ends with its prompt")
        longer = self._length + _LONG_ANSWER_TOKENS - ANSWER_TOKENS
        if reason := why_no_prompt_fits(self._prompts, longer):
            raise NotMeasuredError(reason)
        return self._comparer.judge(_LONG_ANSWER_TOKENS, self._answer_with_late_write)

    def _cold_answer(self, tokens: int) -> Answer:
        self._engine.zero_cache()
        return self._engine.run_request(self._prompt, tokens=tokens).answer

    def _answer_from_replaced_prefix(self) -> Answer:
        engine = self._engine
        engine.zero_cache()
        tenant = serve_tenant(engine, self._prompt)
        is_replaced = engine.write_saved_blocks(engine.cached_among(tenant.blocks))
        reply = engine.run_request(self._prompt, salt=tenant.salt)
        if not (is_replaced and reply.has_hit):
            raise NotMeasuredError(NO_HIT)
        return reply.answer

    def _answer_with_late_write(self) -> Answer:
        engine, writes = self._engine, []

        def write(request_id: str) -> None:
            first_blocks = engine.attention_among(engine.first_blocks_of(request_id))
            writes.append(engine.write_saved_blocks(first_blocks))

        engine.zero_cache()
        with engine.calling_after_tokens(_TOKENS_BEFORE_WRITE, write):
            reply = engine.run_request(self._prompt, tokens=_LONG_ANSWER_TOKENS)
        if not any(writes):
            raise NotMeasuredError("the request held no full attention block while it decoded")
        return reply.answer
