"""What runs in the caller's process: beside an `LLM` or an `AsyncLLM`, or in an API server."""
