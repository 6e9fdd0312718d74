"""How the commands reach a running server. It imports neither torch nor vLLM."""
