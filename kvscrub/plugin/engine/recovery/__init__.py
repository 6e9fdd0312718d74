"""The engine's half of `KVSCRUB_ON_NAN`. `docs/nan.md` explains the rules.

| Module     | What it does                                                                |
|------------|-----------------------------------------------------------------------------|
| `requests` | Drops the outputs with a NaN, and has their requests recomputed or ended    |
| `prefills` | Has the workers search each prefill's blocks, because logits can hide a NaN |
| `blocks`   | Finds where in a request's blocks its NaN begins, and what followed from it |
| `report`   | Logs and counts how each event ended                                        |
"""
