"""Fixes for faults in vLLM that zeroing cannot cure. Each applies only where the fault exists.

| Module             | Runs in | The fault                                       | Can go from     |
|--------------------|---------|-------------------------------------------------|-----------------|
| `graph_guard`      | worker  | A prompt replays a decode graph on stale state  | 0.34 (V2: 0.28) |
| `draft_groups`     | engine  | Every cache group is taken for the drafter's    | 0.33            |
| `advanced_states`  | engine  | A running state gets its prompt's hash          | 0.33            |
| `early_frees`      | engine  | A window frees a block that is still in use     | 0.26            |
| `overstated_hits`  | engine  | With a drafter, a hit is longer than its blocks | 0.26            |
| `hybrid_hits`      | engine  | A prefix hit comes without its recurrent state  | 0.27            |
| `offloading_reset` | engine  | A reset during an offload stops the engine      | 0.34            |
| `file_tier`        | engine  | It ignores a reset, or a file that has gone     | 0.28            |
| `finished_stores`  | engine  | Tokens that no step computed are offloaded      | 0.35            |
| `unwritten_blocks` | engine  | A request hits tokens that no step has written  | Not yet         |
| `padded_prompts`   | engine  | Placeholder drafts stay in a recurrent state    | Not yet         |
| `evicted_stores`   | engine  | An eviction during a CPU offload stops it       | Not yet         |
| `freed_entries`    | both    | A block table names a block its window freed    | See the module  |
| `block_hashes`     | engine  | A hash leaves out part of a block's input       | See the module  |
| `encoder_names`    | engine  | A proxy drops the name of an encoder's output   | 0.30            |
| `pooled_chunks`    | worker  | A resumed pooling request repeats its rows      | 0.34            |
| `aborts`           | caller  | An aborted session or pooling request goes on   | Not yet         |
"""
