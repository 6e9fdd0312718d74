"""Keeps a new request from hitting what other weights computed. `docs/weights.md` has the contract.

| Module     | What it does                                                                    |
|------------|---------------------------------------------------------------------------------|
| `versions` | Knows which weights and adapters the workers have, and derives a key from them  |
| `requests` | Gives each request its key, and deals with those that an update has overtaken   |
| `hashes`   | Puts a key into a request's block hashes                                        |
| `peers`    | Tells a decode server which weights its prefill server had                      |
| `encoder`  | Keeps new requests from the encoder outputs of other weights, here or in a peer |
"""
