"""Real servers for the live check, and the command that checks one."""

import asyncio
import json
import sys
from argparse import ArgumentParser
from contextlib import contextmanager

from kvscrub.commands.live_check import command, options
from tests.engines.processes import SPAWNED
from tests.engines.releases import FULL_GRAPHS
from tests.engines.server import serving

STOCK = {"KVSCRUB_MODE": "off"}
COUNTING = {
    "enable_prefix_caching": True,
    "enable_prompt_tokens_details": True,
    "worker_extension_cls": "tests.commands.live_check.worker.Faults",
}
_ON_THE_CPU = {
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "TORCHDYNAMO_DISABLE": "1",
    # Interpreted, kvscrub's own kernels would take most of the time.
    "KVSCRUB_BACKEND": "torch",
    "KVSCRUB_VERIFY": "on",
}
ON_A_GPU = FULL_GRAPHS | {
    "dtype": "bfloat16",
    "max_num_seqs": 32,
    "gpu_memory_utilization": 0.1,
    "kv_cache_memory_bytes": 8 << 30,
    "load_format": "dummy",
}


@contextmanager
def deployed_on(model, flags, environment, scratch):
    """A server that reports its hits, and that takes `plant`."""
    flags = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in (COUNTING | flags).items()}
    environment = environment | {"VLLM_SERVER_DEV_MODE": "1"}
    if "TRITON_INTERPRET" in environment:
        module, environment = "tests.commands.live_check.serve_on_cpu", environment | _ON_THE_CPU
    else:
        module, environment = "vllm.entrypoints.cli.main", environment | SPAWNED
    program = sys.executable, "-m", module, "serve"
    with serving(model, flags, environment, scratch, program) as server:
        yield server


@contextmanager
def with_random_weights(config, flags, environment, scratch):
    """On a GPU, in bfloat16, with the default attention backend and with decode graphs."""
    config.save_pretrained(scratch / "model")
    with deployed_on(str(scratch / "model"), ON_A_GPU | flags, environment, scratch) as server:
        plant(server, "draw_weights", seed=0)
        yield server


def plant(server, method, **kwargs):
    status, text = server.call("POST", "/collective_rpc", {"method": method, "kwargs": kwargs})
    assert status == 200, text


def parse(*arguments):
    parser = ArgumentParser()
    options.add_options(parser)
    return parser.parse_args(list(map(str, arguments)))


def check(url, *flags):
    """The document that `--json` prints."""
    result = asyncio.run(command.check(parse(url, *flags)))
    if "trials" in result:
        print(_figures_of(result), flush=True)
    return result


def kinds_of(result):
    return {finding["kind"] for finding in result["findings"]}


def _figures_of(result):
    """One line for a test's output, from which the figures in the docs come."""
    largest = max((row["largest_difference"] for row in result["trials"]), default=None)
    keys = (
        "verdict",
        "evidence",
        "block_size",
        "noise",
        "tolerance",
        "wrong_prefix",
        "sent",
        "notes",
        "error",
    )
    summaries = [finding["summary"] for finding in result["findings"]]
    return json.dumps({key: result[key] for key in keys} | {"largest": largest, "found": summaries})
