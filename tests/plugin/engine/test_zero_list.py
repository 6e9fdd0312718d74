"""What sparing and removing do to the ids that vLLM has listed itself."""

from kvscrub.plugin.engine.zero_list import ZeroList


def list_after(edit):
    from vllm.v1.core.sched.output import SchedulerOutput

    step = SchedulerOutput.make_empty()
    step.new_block_ids_to_zero = [1, 2]
    zero_list = ZeroList(step, [2, 3, 4])
    edit(zero_list, {2, 3})
    zero_list.write_to_step()
    return step.new_block_ids_to_zero


def test_a_spared_block_still_gets_vllms_own_zeroing(cpu_host):
    assert cpu_host.run(list_after, ZeroList.spare) == [1, 2, 4]


def test_a_removed_block_gets_none(cpu_host):
    assert cpu_host.run(list_after, ZeroList.remove) == [1, 4]
