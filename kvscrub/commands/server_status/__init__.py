"""`kvscrub status URL`. It must start fast, so it imports neither torch nor vLLM."""
