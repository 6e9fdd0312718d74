"""How an engine core and its workers get processes of their own."""

import os
import signal
from contextlib import contextmanager

SPAWNED = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
"""Each process imports vLLM and loads the plugin by itself, which takes many seconds."""
FORKED = SPAWNED | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
"""Each process starts with what its parent has imported. This is vLLM's default for an `LLM`."""


@contextmanager
def frozen(process_id):
    os.kill(process_id, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process_id, signal.SIGCONT)
