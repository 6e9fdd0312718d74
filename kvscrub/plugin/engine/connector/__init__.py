"""The engine's half of clearing beside a KV connector. `docs/connectors.md` explains the races.

| Module   | What it does                                                           |
|----------|------------------------------------------------------------------------|
| `plan`   | Decides at start-up what is safe beside this connector, and reports it |
| `loads`  | Marks the steps that admit a load, and spares an unordered load's blocks |
| `stores` | Keeps a clear away from the blocks that a store may still have to read |
"""
