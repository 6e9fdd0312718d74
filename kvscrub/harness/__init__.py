"""Real engines on any machine, which the commands, the benchmarks and the tests share.

A server never imports this package.
"""
