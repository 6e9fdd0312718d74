"""Real engines in child processes, for `kvscrub check`, `kvscrub bench` and the tests.

A server never imports this package.
"""
