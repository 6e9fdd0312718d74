"""The engine's half of clearing with a KV connector. `docs/connectors.md` explains the races.

| Module     | What it does                                                                 |
|------------|------------------------------------------------------------------------------|
| `plan`     | Decides at start-up what is safe with this connector, and reports it         |
| `rules`    | Applies the plan in each step                                                |
| `stores`   | Makes a connector end its stores from the blocks that a step will clear      |
| `loads`    | Finds the targets of loads that cannot wait, and refuses loads of bad blocks |
| `keys`     | Hides from a connector the requests that its own keys cannot tell apart      |
| `failures` | Discards what was computed from a synchronous load that failed               |
"""
