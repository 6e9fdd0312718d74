"""Random prompts, which are the same for both engines and in every run."""

import random
from typing import Any

from kvscrub.commands.check.answers import ANSWER_TOKENS

Prompt = tuple[int, ...]


class Prompts:
    def __init__(self, llm: Any) -> None:
        config = llm.llm_engine.vllm_config
        vocabulary_size = config.model_config.get_vocab_size()
        # Special tokens, such as image placeholders, sit at the ends of a vocabulary.
        self.tokens = range(vocabulary_size // 8, vocabulary_size // 2)
        self.longest: int = config.model_config.max_model_len - ANSWER_TOKENS
        self._random = random.Random(0)

    def new(self, length: int) -> Prompt:
        """Return a prompt of this length, or the longest that leaves room for an answer."""
        return tuple(self._random.choices(self.tokens, k=min(length, self.longest)))
