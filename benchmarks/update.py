"""What kvscrub adds to an update of the weights, with the shape of Llama 3 8B, on a GPU.

An update here is one call of the model's `load_weights` for each norm, and then a new request. The
time that kvscrub adds does not depend on how much is written. It lies in the wrapper of each call,
and in the first request after them, which is compared with the second.
Arguments are vLLM's engine flags.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from kvscrub.harness.engine_process import running_engine
from kvscrub.harness.isolation import local_environment
from kvscrub.harness.job import Job

UPDATES, CALLS = 9, 1000


def milliseconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = perf_counter()
    action()
    torch.cuda.synchronize()
    return 1000 * (perf_counter() - start)


@torch.no_grad()
def measure(llm: Any) -> None:
    from vllm import SamplingParams

    (model,) = llm.apply_model(lambda model: model)
    norms = [(name, one) for name, one in model.named_parameters() if "norm" in name]
    sampling = SamplingParams(max_tokens=1, detokenize=False)
    ask = partial(llm.generate, {"prompt_token_ids": [1, 2, 3]}, sampling, use_tqdm=False)
    ask()
    added = []
    for _ in range(UPDATES):
        for name, norm in norms:
            model.load_weights([(name, torch.rand_like(norm))])
        added.append(milliseconds(ask) - milliseconds(ask))
    watched, plain = (
        min(milliseconds(lambda load=load: [load([]) for _ in range(CALLS)]) for _ in range(3))
        for load in (model.load_weights, partial(type(model).load_weights, model))
    )
    size = sum(one.nbytes for one in model.parameters()) / 1e9
    print(
        f"{size:.1f} GB of weights: the first request after an update takes "
        f"{statistics.median(added):.1f} ms more ({min(added):.1f} to {max(added):.1f}), and "
        f"{CALLS:,} calls of load_weights take {watched - plain:.1f} ms more"
    )


def main() -> None:
    from kvscrub.bench.models import describe_model

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    _, engine_flags = parser.parse_known_args()
    os.environ.update(local_environment({}), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    flags = [f"--kv-cache-memory-bytes={1 << 30}", "--enable-prefix-caching", "--enforce-eager"]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(engine_flags=flags + engine_flags, interpreted=False, scratch=folder)
        describe = partial(describe_model, "8b", Path(folder))
        with running_engine(job, describe, partial(print, file=sys.stderr)) as llm:
            measure(llm)


if __name__ == "__main__":
    main()
