"""The engine's half of clearing with a KV connector. `docs/connectors.md` explains the races.

| Module     | What it does                                                              |
|------------|---------------------------------------------------------------------------|
| `plan`     | Decides at start-up what is safe with this connector, and reports it      |
| `hooks`    | Attaches what the plan asks for to the scheduler and the connector        |
| `loads`    | Marks the steps that admit a load, and spares an unordered load's blocks  |
| `stores`   | Makes a connector end its stores from the blocks that a step will clear   |
| `leases`   | Finds the free blocks that a late peer may still read                     |
| `releases` | Spares the blocks for whose stores nothing would wait                     |
"""
