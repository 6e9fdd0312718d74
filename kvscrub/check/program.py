"""What each of the check's two engine processes runs."""

from pathlib import Path
from typing import Any

from kvscrub.check.findings import Findings
from kvscrub.harness.engine_process import Report, running_engine, serve
from kvscrub.harness.job import Job
from kvscrub.installation import default_device
from kvscrub.integration.selection import integration_for

_TINY_WIDTH_INTERPRETED = 64
# Wide enough that an accelerator's memory does not turn into millions of blocks.
_TINY_WIDTH = 512
_TINY_ENGINE = {"gpu_memory_utilization": 0.25, "max_num_seqs": 16}


def run(job: Job, report: Report) -> Findings:
    with running_engine(job, make_tiny_hybrid, report) as llm:
        from kvscrub.check.experiment import Experiment

        return Experiment(llm, report).run()


def make_tiny_hybrid(job: Job) -> dict[str, Any]:
    from kvscrub.harness.tiny_model import HYBRID_CONFIGS, overrides_for, save_random_model

    hybrid = integration_for(default_device().type).tiny_hybrid()
    folder = Path(job["scratch"], "model")
    width = _TINY_WIDTH_INTERPRETED if job["interpreted"] else _TINY_WIDTH
    config = HYBRID_CONFIGS[hybrid.recurrent_layer](width)
    save_random_model(config, folder)
    return {
        **({} if job["interpreted"] else _TINY_ENGINE),
        **hybrid.engine_defaults,
        "model": str(folder),
        "hf_overrides": overrides_for(config),
    }


if __name__ == "__main__":
    serve(run)
