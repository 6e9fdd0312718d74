"""The engine's half of `KVSCRUB_ON_NAN`. `docs/nan.md` explains the rules.

| Module      | What it does                                                                 |
|-------------|------------------------------------------------------------------------------|
| `recovery`  | Decides what happens to a request whose output was NaN, and to its blocks    |
| `steps`     | Finds the NaNs in a step's output, and drops the outputs that followed them  |
| `blocks`    | Has the workers search a request's blocks, and evicts the bad ones           |
| `connector` | Keeps a KV connector from loading or storing the bad blocks                  |
| `report`    | Logs and counts how each event ended                                         |
"""
