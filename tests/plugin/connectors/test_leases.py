"""A peer that comes after its lease has run out must not read zeros. NIXL has tests of its own."""

import time

import pytest

import kvscrub
from tests.engines import moriio, scenarios
from tests.engines.driver import driving
from tests.engines.releases import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (0, 36), reason="MoRIIO runs here with 0.36 only")

SECONDS = 0.2


def compute_for_a_peer(driver, name):
    """Returns the blocks that the connector keeps for the peer."""
    asking = {"kv_transfer_params": {"do_remote_decode": True, "transfer_id": name}}
    driver.add(name, scenarios.random_prompt(1, 37), 1, salt=name, extra_args=asking)
    driver.finish()
    return driver.held


def release_a_lease(model, options, is_late):
    """Returns the lease's blocks, those that then have data, what a forget says, and the status."""
    with pytest.MonkeyPatch.context() as patches:
        worker = moriio.without_a_peer(patches)
        with driving(model, options, watched=False) as driver:
            blocks = compute_for_a_peer(driver, "tenant")
            if is_late:
                time.sleep(SECONDS)
                # The connector looks at its deadlines only when a worker has some news.
                worker.read_by_peer.add("another request")
            else:
                worker.read_by_peer.update(driver.scheduler.requests)
            driver.step_until(lambda: not driver.held)
            driver.step()
            dirty = driver.dirty
            try:
                answer = kvscrub.forget(driver.llm, "tenant")
            except kvscrub.KVScrubError as error:
                answer = str(error)
            return blocks, dirty, answer, driver.status


@pytest.fixture
def run(cpu_host):
    def run(seconds, is_late):
        connector = moriio.moriio_producer(defer_timeout=seconds)
        options = {"kv_transfer_config": connector, "enable_prefix_caching": False}
        arguments = cpu_host.model("dense"), cpu_host.engine_defaults | options, is_late
        return cpu_host.run(release_a_lease, *arguments, environment={"KVSCRUB_MODE": "free"})

    return run


def test_the_blocks_of_a_lease_that_ran_out_keep_their_data(run):
    blocks, dirty, refusal, status = run(SECONDS, is_late=True)
    assert blocks
    assert dirty == blocks
    assert f"may still read {len(blocks)} of its blocks" in refusal
    assert "lease has run out wait until they are reused" in status["details"]["free_mode"]


def test_the_blocks_that_the_peer_has_read_in_time_are_cleared(run):
    blocks, dirty, receipt, _ = run(600, is_late=False)
    assert (dirty, receipt["blocks"]) == (set(), len(blocks))
    assert blocks
