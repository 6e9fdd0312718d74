"""Real vLLM engines for the tests: tiny models, and processes to run them in."""
