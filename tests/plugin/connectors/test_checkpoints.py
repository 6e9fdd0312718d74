"""From vLLM 0.36, a Mamba prefill saves a checkpoint in a block that is in no block table."""

from random import Random

import pytest

from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.marking_model import MarkingModel
from tests.engines.offloading import connector_config
from tests.engines.releases import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (0, 36), reason="this release has no such blocks")

SENDER = "tests.engines.slow_sender"
OPTIONS = {
    "kv_transfer_config": connector_config("HybridSender", SENDER),
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
    "async_scheduling": False,
    "scheduling_policy": "priority",
    "long_prefill_token_threshold": 64,
    "max_model_len": 192,
    "num_gpu_blocks_override": 32,
}


def schedule_a_checkpoint(model, options, is_preempted):
    """Returns the checkpoint's block and the step's list, when a prompt's last chunk is scheduled.

    With `is_preempted`, a later request of that step finds the pool empty, and outranks the prompt.
    """
    with driving(model, options, watched=False) as driver:
        MarkingModel(driver, Random(0))
        managers = driver.scheduler.kv_cache_manager.coordinator.single_type_managers
        (mamba,) = [one for one in managers if type(one).__name__ == "MambaManager"]
        prepare, checkpoints = mamba.prepare_prefill_checkpoint, []

        def note_checkpoint(*args, **kwargs):
            if checkpoint := prepare(*args, **kwargs):
                checkpoints.append(checkpoint[1].block_id)
            return checkpoint

        def empty_the_pool_for_the_winner(request, *args, **kwargs):
            if request.request_id.startswith("winner") and not driver.scheduler.waiting:
                driver.pool.get_new_blocks(driver.pool.get_num_free_blocks())
            return allocate_slots(request, *args, **kwargs)

        # vLLM does not cut a prompt into chunks when it is the only request.
        driver.add("bystander", scenarios.random_prompt(1, 4), 8)
        driver.add("victim", scenarios.random_prompt(2, 165), priority=9)
        driver.step()
        driver.add("winner", scenarios.random_prompt(3, mamba.block_size), 4)
        driver.step()
        mamba.prepare_prefill_checkpoint = note_checkpoint
        allocate_slots = driver.scheduler.kv_cache_manager.allocate_slots
        if is_preempted:
            driver.scheduler.kv_cache_manager.allocate_slots = empty_the_pool_for_the_winner
        step = driver.scheduler.schedule()
        assert bool(step.preempted_req_ids) == is_preempted
        (checkpoint,) = checkpoints
        is_free = not driver.pool.blocks[checkpoint].ref_cnt
        assert is_free, "no later step would be given this block"
        return checkpoint, step.new_block_ids_to_zero


@pytest.fixture
def run(cpu_host):
    def run(is_preempted, vouched=""):
        arguments = cpu_host.model("mamba2_hybrid"), cpu_host.engine_defaults | OPTIONS
        environment = {"KVSCRUB_ORDERED_CONNECTORS": vouched}
        return cpu_host.run(
            schedule_a_checkpoint, *arguments, is_preempted, environment=environment
        )

    return run


def test_a_checkpoint_that_a_preemption_takes_back_within_its_step_is_not_cleared(run):
    checkpoint, listed = run(is_preempted=True, vouched=f"{SENDER}.HybridSender")
    assert listed
    assert checkpoint not in listed


def test_a_new_checkpoint_is_not_mistaken_for_a_block_that_was_released_early(run):
    checkpoint, listed = run(is_preempted=False)
    assert checkpoint in listed
