"""A release that renames one of a connector's private names starts, and says what it lost."""

import pytest

import kvscrub
from tests.engines import moriio, scenarios
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.nans import RECOVER
from tests.engines.offloading import (
    OFFLOADING,
    SIMPLE,
    connector_config,
    multi,
    offload_to_host_memory,
)
from tests.engines.releases import RELEASE
from tests.engines.renames import rename

pytestmark = pytest.mark.skipif(RELEASE < (0, 36), reason="these are the newest release's names")

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
OFFLOADING_SCHEDULER = f"{CONNECTORS}.offloading.scheduler:OffloadingConnectorScheduler"
SIMPLE_CONNECTOR = f"{CONNECTORS}.simple_cpu_offload_connector:{SIMPLE}"
SIMPLE_SCHEDULER = "vllm.v1.simple_kv_offload.manager:SimpleCPUOffloadScheduler"
MULTI = f"{CONNECTORS}.multi_connector:MultiConnector"
REUSED = OFFLOADING_SCHEDULER, "_current_batch_write_candidate_block_ids"
PROMPT = scenarios.random_prompt(1, 37)


def serve_after_renames(model, options, renames):
    """Returns the answer, the status, and the refusal of a reset."""
    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches).is_hurried = True
        moriio.without_a_peer(patches)
        for owner, name in renames:
            rename(patches, owner, name)
        with driving(model, options, watched=False) as driver:
            answer, _ = driver.ask(PROMPT)
            status = driver.status
            try:
                kvscrub.reset(driver.llm)
            except kvscrub.KVScrubError as error:
                return answer, status, str(error)
            return answer, status, None


@pytest.fixture
def serve(cpu_host):
    def serve(connector, *renames, environment=None):
        """Returns the status, and the refusal of a reset if there is one."""
        options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
        arguments = cpu_host.model("dense"), options | {"enable_prefix_caching": True}, renames
        answer, *rest = cpu_host.run(serve_after_renames, *arguments, environment=environment)
        assert [answer] == cpu_host.transformers_answers("dense", [PROMPT])
        return rest

    return serve


@pytest.mark.parametrize(
    ("connector", "owner", "name"),
    [
        (connector_config(OFFLOADING), *REUSED),
        (connector_config(OFFLOADING), OFFLOADING_SCHEDULER, "_req_status"),
        (connector_config(SIMPLE), SIMPLE_CONNECTOR, "scheduler_manager"),
        (connector_config(SIMPLE), SIMPLE_SCHEDULER, "_process_store_completion"),
        (moriio.moriio_producer(), f"{moriio.MODULE}:MoRIIOConnectorScheduler", "_defer_timeout"),
    ],
)
def test_the_connector_becomes_unknown_and_new_blocks_are_still_cleared(
    serve, connector, owner, name
):
    status, _ = serve(connector, (owner, name))
    (limit,) = status["limits"]
    assert f"{connector['kv_connector']} may load into" in limit
    assert name in limit
    assert not status["protected"]
    assert status["cleared_by_cause"]["allocate"]["blocks"]


def test_strict_mode_stops_instead_even_if_the_user_vouches_for_the_connector(serve):
    vouched = f"{CONNECTORS}.offloading_connector.{OFFLOADING}"
    settings = {"KVSCRUB_STRICT": "on", "KVSCRUB_ORDERED_CONNECTORS": vouched}
    with pytest.raises(HostError, match=f"StrictModeError.*{REUSED[1]}"):
        serve(connector_config(OFFLOADING), REUSED, environment=settings)


def test_nan_handling_stops_if_an_eviction_could_end_the_engine(serve):
    renamed = SIMPLE_SCHEDULER, "_process_store_completion"
    with pytest.raises(HostError, match=f"KVSCRUB_ON_NAN=recover cannot work.*{renamed[1]}"):
        serve(connector_config(SIMPLE), renamed, environment=RECOVER)


def test_members_are_found_by_either_of_their_names(serve):
    status, refusal = serve(multi(connector_config(OFFLOADING)), (MULTI, "_connectors"))
    assert (status["protected"], refusal) == (True, None)
    assert status["details"]["connector"] == "MultiConnector(OffloadingConnector)"


@pytest.mark.parametrize(
    ("connector", "renames"),
    [
        (multi(connector_config(OFFLOADING)), [(MULTI, "sub_connectors"), (MULTI, "_connectors")]),
        (moriio.moriio_producer(), [(f"{moriio.MODULE}:MoRIIOConnector", "mode")]),
    ],
)
def test_nothing_is_cleared_if_the_name_tells_whether_clearing_is_safe(serve, connector, renames):
    vouched = {"KVSCRUB_ORDERED_CONNECTORS": renames[-1][0].replace(":", ".")}
    status, refusal = serve(connector, *renames, environment=vouched)
    (limit,) = status["limits"]
    assert renames[-1][1] in limit
    assert (status["backend"], status["blocks_cleared"]) == (None, 0)
    assert limit in refusal


def test_a_worker_that_cannot_find_the_load_stream_waits_on_the_host(serve):
    status, _ = serve(connector_config(SIMPLE), (SIMPLE_CONNECTOR, "worker_handler"))
    assert status["protected"]
    assert "worker_handler" in status["details"]["connector_wait"]
