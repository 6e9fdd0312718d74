"""What kvscrub needs from vLLM, and how each release spells it.

| Module                | What it holds                                                          |
|-----------------------|------------------------------------------------------------------------|
| `protocols`           | The members of vLLM's classes that every supported release has         |
| `probes`              | The attributes that only some releases have, and where each is defined |
| `features`            | Changes in vLLM's behaviour that no attribute shows                    |
| `safe_classes`        | The cache specs and managers whose blocks are safe to clear            |
| `constant_layers`     | The layers whose full blocks never change, so that a checksum holds    |
| `cache_rewriters`     | Finding the engines in which a full block can be written again         |
| `connector_table`     | The KV connectors that are known, and how each one transfers           |
| `connectors`          | Finding a connector's members, and its row in that table               |
| `connector_probes`    | The private attributes of connectors that kvscrub uses                 |
| `connector_internals` | Typed functions over those attributes                                  |
| `connector_patches`   | Finding the code that a connector's package has put into a worker      |
| `connector_pools`     | The offloading connectors' pools in host memory                        |
| `slot_layout`         | The bytes of a pool's slot that a store leaves unwritten               |
| `connector_files`     | Whether a connector's files are this engine's own                      |
| `connector_lmcache`   | The chunks and lookups of an LMCache that runs inside vLLM             |
| `lmcache_server`      | Deleting objects from LMCache's server                                 |
| `load_streams`        | The connectors whose loads can wait for a clear on the GPU             |
| `engine`              | Typed functions over the engine core and the scheduler's output        |
| `engine_inputs`       | The messages that the engine core's input thread queues                |
| `entry_points`        | The classes that turn a request's outputs into an answer               |
| `outputs`             | Changing what a step sends to its clients                              |
| `media_caches`        | The caches of images, audio and video                                  |
| `token_buffers`       | Where the runners keep token ids                                       |
| `preemption`          | Dropping a request's output, preempting it and ending it between steps |
| `salts`               | Undoing vLLM's rewrites of a request's `cache_salt`                    |
| `sampling`            | Where the runners compute logits and sample from them                  |
| `lm_head`             | Whether a CUDA graph can stand in for a model's `compute_logits`       |
| `v1_requests`         | Undoing dropped steps in the V1 runner's state for a request           |
| `worker`              | Typed functions over a worker                                          |
| `weights`             | A model's tensors and adapters, and the settings that change KV        |
| `runner`              | The adapter for vLLM's V1 and V2 model runners                         |
| `block_tables`        | The rows of the runners' block tables                                  |
| `views`               | The three ways in which releases bind the cache to layers              |
| `bindings`            | Noticing that a layer was bound to new cache tensors                   |
| `ray_actors`          | The environment variables that vLLM copies to Ray actors               |
| `versions`            | The releases that are tested                                           |
"""
