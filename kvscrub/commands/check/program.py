"""What each of the check's two engine processes runs."""

from pathlib import Path
from typing import Any, TypedDict

from kvscrub.commands.check.findings import Findings
from kvscrub.commands.check.options import (
    drop_shared_options,
    fit_to_interpreter,
    refuse_unsupported_model,
)
from kvscrub.commands.installation import default_device
from kvscrub.harness.engine_flags import read_flags
from kvscrub.harness.engine_process import Report, engine_from, serve
from kvscrub.harness.interpreter.attention import use_torch_attention
from kvscrub.harness.job import Job
from kvscrub.integration.selection import integration_for

_TINY_WIDTH_INTERPRETED = 64
# Wide enough that an accelerator's memory does not turn into millions of blocks.
_TINY_WIDTH = 512
_TINY_CONTEXT = 2048
_TINY_ENGINE = {"gpu_memory_utilization": 0.25, "max_num_seqs": 16}


class Result(TypedDict):
    findings: Findings
    ignored_flags: list[str]


def run(job: Job, report: Report) -> Result:
    report("importing vLLM")
    arguments, ignored_flags = read_flags(job, make_tiny_hybrid)
    ignored_flags += drop_shared_options(arguments)
    if job["interpreted"]:
        ignored_flags += fit_to_interpreter(arguments)
    ignored_flags.sort()
    is_users_model = not Path(arguments.model).is_relative_to(job["scratch"])
    if is_users_model:
        refuse_unsupported_model(arguments)
    with engine_from(arguments, ignored_flags, job, report) as llm:
        from kvscrub.commands.check.experiment import Experiment

        if job["interpreted"]:
            from kvscrub.harness.interpreter.shims import allow_argmax_of_nans

            llm.collective_rpc(allow_argmax_of_nans)
            if is_users_model:
                llm.collective_rpc(use_torch_attention)
        return Result(findings=Experiment(llm, report).run(), ignored_flags=ignored_flags)


def make_tiny_hybrid(job: Job) -> dict[str, Any]:
    from kvscrub.harness.tiny_model import HYBRID_CONFIGS, overrides_for, save_random_model

    hybrid = integration_for(default_device().type).tiny_hybrid()
    folder = Path(job["scratch"], "model")
    width = _TINY_WIDTH_INTERPRETED if job["interpreted"] else _TINY_WIDTH
    config = HYBRID_CONFIGS[hybrid.recurrent_layer](width)
    if hybrid.recurrent_layer == "Mamba2":
        # Only a recurrent layer that follows attention can save a state from a damaged KV block.
        config.layer_types = config.layer_types[::-1]
        # The trials need a prompt of up to three blocks, and a wide state makes a block long.
        config.max_position_embeddings = _TINY_CONTEXT
    save_random_model(config, folder)
    return {
        **({} if job["interpreted"] else _TINY_ENGINE),
        **hybrid.engine_defaults,
        "model": str(folder),
        "hf_overrides": overrides_for(config),
    }


if __name__ == "__main__":
    serve(run)
