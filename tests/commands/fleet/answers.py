"""Answers for the small servers. `test_real_servers.py` gets the real ones."""

FORGET, RESET, AUDIT = (f"/v1/kvscrub/{name}" for name in ("forget", "reset", "audit"))
RECEIPT = {
    "blocks": 1200,
    "bytes": 4096,
    "offloaded_blocks": 2,
    "files": 1,
    "aborted_requests": 0,
    "not_reached": [],
    "salt_digest": "5e884898",
    "salt_seen": True,
    "host": "pod",
}
FORGETS = {FORGET: RECEIPT}
