"""`kvscrub conformance`: the contract tests, on this machine's device. No server imports it."""
