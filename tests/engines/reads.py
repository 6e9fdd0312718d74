"""The calls with which an engine has its one worker read blocks."""

import numpy as np

from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers


def prepare(engine):
    (coverage,) = call_workers(engine.llm, worker_calls.prepare_reads)
    return coverage


def read(engine, blocks_by_group):
    arrays = {group: np.array(ids, np.int32) for group, ids in blocks_by_group.items()}
    (readings,) = call_workers(engine.llm, worker_calls.read_blocks, arrays, False)
    return readings
