"""Models, loads and paired passes for timing a real engine.

`kvscrub bench --end-to-end` and the programs in `benchmarks/` share them.
"""
