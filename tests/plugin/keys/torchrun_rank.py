"""One of two ranks under torchrun. Its arguments are a model and the engine's options."""

import json
import os
import sys

import torch.distributed as dist
from vllm import LLM

from tests.engines import scenarios
from tests.plugin.keys.test_updates import change_the_second_rank

rank = int(os.environ["RANK"])
llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
hits = []
for factor in (1, 1, 2, 1, 0.5):
    # The other rank has no sign of this call.
    if rank == 1:
        llm.collective_rpc(change_the_second_rank, args=(factor,))
    (output,) = scenarios.generate(llm, [scenarios.random_prompt(1, 18)])
    hits.append(output.num_cached_tokens)
dist.barrier()
print(f"rank {rank} hits {hits}")
