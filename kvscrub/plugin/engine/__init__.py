"""What runs in the engine core's process. `docs/architecture.md` follows a step through it.

| Module      | What it does                                                                    |
|-------------|---------------------------------------------------------------------------------|
| `startup`   | Decides whether kvscrub is enabled, with the help of `support`, and installs it |
| `patches`   | Lists every method of vLLM's that is wrapped, and why                           |
| `scrubber`  | Wraps a whole step in order. `between_steps` wraps the other calls              |
| `ledger`    | Keeps what is known of each block, and says why it may not be cleared now       |
| `steps`     | Keeps the steps in flight, and what each one carries                            |
| `transfers` | Orders clears with a KV connector's loads and stores                            |
| `offload`   | Erases the copies that a connector keeps in host memory and in files            |
| `checksums` | Has the workers read blocks after a step, and compares the checksums            |
| `keys`      | Gives each request a key for the weights and the adapter that it runs with      |

`forget`, `retention`, `recovery`, `verifier`, `reset`, `pause`, `audit`, `status`, `heartbeat` and
`idle` are clients of those from `ledger` on, and patch nothing. `tenant_data` drops what lies
outside the KV cache, and `relay` passes that request on to the other API servers.
"""
