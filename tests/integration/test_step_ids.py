import pickle

from kvscrub.integration.step_ids import StepIds, received_by


def test_the_groups_reach_a_worker_in_another_process():
    ids = StepIds([4, 5, 6])
    ids.groups = {4: 0, 5: 1}
    assert received_by([1], pickle.loads(pickle.dumps(ids, pickle.HIGHEST_PROTOCOL))) == [5, 6]
