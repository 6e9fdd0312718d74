"""The live check through a proxy, on two servers that the real NIXL library joins."""

from contextlib import ExitStack

import pytest

from tests.commands.live_check.deployments import STOCK, check, deployed_on
from tests.commands.live_check.router import Router
from tests.engines.nixl_pair import ENVIRONMENT, reserved_port
from tests.engines.releases import needs_0_36


@needs_0_36
@pytest.mark.long
def test_a_sound_pair_is_clean(cpu_host, cpu_environment, tmp_path_factory):
    model, servers = cpu_host.model("dense"), {}
    with ExitStack() as stack:
        for role in ("kv_producer", "kv_consumer"):
            port = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(stack.enter_context(reserved_port()))}
            transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
            transfer["kv_connector_extra_config"] = {"num_threads": 0}
            flags = {"kv_transfer_config": transfer, "num_gpu_blocks_override": 300}
            environment = cpu_environment | STOCK | ENVIRONMENT | port
            scratch = tmp_path_factory.mktemp(role)
            server = deployed_on(model, cpu_host.engine_defaults | flags, environment, scratch)
            servers[role] = stack.enter_context(server)
        proxy = Router(servers["kv_consumer"].url, prefill=servers["kv_producer"].url)
        url = stack.enter_context(proxy.running())
        short = "--model", model, "--rounds=1", "--max-prompt-tokens=32"
        result = check(url, *short)
        # The decode server then counts every transfer as cached, as older releases do.
        proxy.passes_prefill_hits = False
        uncounted = check(url, *short)
        metrics = servers["kv_consumer"].call("GET", "/metrics")[1]

    assert (result["verdict"], result["evidence"]) == ("clean", "cached_tokens")
    assert (uncounted["findings"], uncounted["error"]) == ([], None)
    assert uncounted["evidence"] != "cached_tokens"
    (loaded,) = [
        one for one in metrics.splitlines() if one.startswith("vllm:nixl_bytes_transferred_sum")
    ]
    assert float(loaded.split()[-1]) > 0
