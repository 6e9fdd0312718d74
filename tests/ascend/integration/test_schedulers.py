"""vllm-ascend's own schedulers, most of which rewrite `schedule` and list no block."""

import pytest

from tests.ascend.engine import IS_0_23, NUM_BLOCKS, hybrid

# On the chip where a wrong group would show too.
pytestmark = pytest.mark.npu_model("310P")

IN_BOTH = [
    "patch.platform.patch_balance_schedule.BalanceScheduler",
    "core.recompute_scheduler.RecomputeScheduler",
    "core.recompute_scheduler.AsyncRecomputeScheduler",
]
# SchedulerDynamicBatch does not take vLLM 0.23's arguments, and so starts no engine.
IN_0_23 = ["core.scheduler_profiling_chunk.ProfilingChunkScheduler"]
IN_0_35 = [
    "core.batch_job_aware_scheduler.BatchJobAwareScheduler",
    "core.dyntra_lb_scheduler.DyntraLBScheduler",
    "core.short_request_first_scheduler.ShortRequestFirstAsyncScheduler",
]


@pytest.mark.parametrize("path", IN_BOTH + (IN_0_23 if IS_0_23 else IN_0_35))
def test_its_new_blocks_are_zero(start, path):
    name = path.rpartition(".")[2]
    engine = start(hybrid(), scheduler_cls=f"vllm_ascend.{path}", async_scheduling="Async" in name)
    report = engine.serve()

    assert type(engine.scheduler).__name__ == name
    assert len(report.handed_out) > NUM_BLOCKS
    assert report.stale | report.damaged | report.cleared_for_others == set()
