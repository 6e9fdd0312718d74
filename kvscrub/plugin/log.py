"""kvscrub's logger."""

import logging

# A child of vLLM's logger, so that vLLM's handlers and levels apply.
logger = logging.getLogger("vllm.kvscrub")
