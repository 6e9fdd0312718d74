"""The engine's half of recovery from a NaN or a corrupt block.

`docs/nan.md` and `docs/checksums.md` explain the rules.

| Module       | What it does                                                                |
|--------------|-----------------------------------------------------------------------------|
| `requests`   | Drops the outputs with a NaN, and has their requests recomputed or ended    |
| `prefills`   | Finds the prefills that have read a NaN, because logits can hide one        |
| `blocks`     | Finds where in a request's blocks its NaN begins, and what followed from it |
| `corruption` | Evicts what a check has found, and has its requests recomputed or ended     |
| `cases`      | Describes a corrupt block and its request, for the log                      |
| `restarts`   | Preempts or ends a request for either, and limits its recomputations        |
| `report`     | Logs and counts how each event ended                                        |
"""
