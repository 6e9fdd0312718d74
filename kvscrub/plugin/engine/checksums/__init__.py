"""The engine's half of `KVSCRUB_VERIFY`. `docs/checksums.md` explains the rules.

The workers keep no checksums. After a step, one queued call has them read some blocks, and return
a checksum and a flag for NaN for each. The first reading of a final block becomes its checksum, and
later ones are compared with that.

| Module       | What it does                                                              |
|--------------|---------------------------------------------------------------------------|
| `scope`      | Decides at start-up what is checked, and says why where nothing can be    |
| `checks`     | Collects the blocks to read between two steps, and sends them in one call |
| `planner`    | Decides when a request's blocks are final, and when they are read again   |
| `rewrites`   | Plans the reads of loaded blocks, and of those about to be overwritten    |
| `reads`      | Marks blocks as final for those two, and adds them to the open check      |
| `background` | Chooses the blocks for the background check, within its share of time     |
| `table`      | Keeps each block's checksum                                               |
| `checker`    | Compares the workers' answers with the table, and counts                  |
| `loads`      | Judges a block that a KV connector has loaded                             |
| `stored`     | Keeps the checksums of the copies that a KV connector may have stored     |
| `finishes`   | Holds back a request's last output until its blocks have been checked     |
"""
