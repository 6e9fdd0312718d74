"""The commands that call many servers. `status` is a probe, so none imports torch or vLLM."""
