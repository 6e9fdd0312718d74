"""What the check drops from a server's options, and which models it refuses."""

import json

import pytest
import transformers

from kvscrub.commands.check import options
from kvscrub.harness.engine_flags import read_flags
from tests.engines.host import HostError
from tests.engines.releases import needs_0_36

pytestmark = [pytest.mark.hooks, pytest.mark.slow]
IN_MEMORY = {"cpu_bytes_to_use": 1 << 20}


def arguments_for(flags):
    arguments, _ = read_flags({"engine_flags": flags, "interpreted": True}, None)
    return arguments


def after_dropping(flags, drop=options.drop_shared_options):
    """Returns the dropped flags, and the connector and engine id of vLLM's final configuration."""
    arguments = arguments_for(flags)
    dropped = drop(arguments)
    config = arguments.create_engine_config()
    assert (config.parallel_config.world_size_across_dp, config.kv_events_config) == (1, None)
    connector = config.kv_transfer_config
    return dropped, connector and connector.kv_connector, connector and connector.engine_id


def connector_flag(name, extra, **others):
    config = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return f"--kv-transfer-config={json.dumps(config | others)}"


@pytest.mark.parametrize(
    "flags",
    [
        [connector_flag("ExampleConnector", {"shared_storage_path": "store"})],
        [connector_flag("OffloadingConnector", IN_MEMORY | {"spec_name": "TieringOffloadingSpec"})],
        [connector_flag("SimpleCPUOffloadConnector", IN_MEMORY | {"disk_path": "store"})],
        [connector_flag("OffloadingConnector", IN_MEMORY, kv_connector_module_path="theirs")],
        ["--kv-offloading-backend=lmcache", "--kv-offloading-size=1"],
        ['--kv-events-config={"enable_kv_cache_events": true}'],
        ["--load-format=ipc_cache", '--model-loader-extra-config={"socket_path": "live"}'],
        pytest.param(['--model-share-config={"export": true}'], marks=needs_0_36),
        ["--data-parallel-address=192.0.2.1", "--data-parallel-size=2", "--nnodes=2"],
    ],
)
def test_what_reaches_beyond_the_engine_is_dropped(cpu_host, flags):
    names = [flag.partition("=")[0] for flag in flags]
    assert cpu_host.run(after_dropping, [cpu_host.model("dense"), *flags]) == (names, None, None)


@pytest.mark.parametrize(
    "flag",
    [connector_flag("OffloadingConnector", IN_MEMORY, engine_id="live"), "--kv-offloading-size=1"],
)
def test_offloading_to_host_memory_stays_and_shares_no_file(cpu_host, flag):
    dropped, connector, engine_id = cpu_host.run(after_dropping, [cpu_host.model("dense"), flag])
    assert (dropped, connector) == ([], "OffloadingConnector")
    assert engine_id != "live"


def test_on_the_cpu_offloading_and_a_long_context_are_dropped(cpu_host):
    flags = [cpu_host.model("dense"), "--kv-offloading-size=1", "--max-model-len=8192"]
    dropped, connector, _ = cpu_host.run(after_dropping, flags, options.fit_to_interpreter)
    assert (dropped, connector) == (["--kv-offloading-size", "--max-model-len"], None)


def refuse(model):
    options.refuse_unsupported_model(arguments_for([model]))


def test_an_encoder_is_refused(cpu_host):
    with pytest.raises(HostError, match="is an encoder-only model: it has no KV cache"):
        cpu_host.run(refuse, cpu_host.model("encoder"))


def test_an_encoder_decoder_model_is_refused(cpu_host, tmp_path):
    config = transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"])
    config.save_pretrained(tmp_path)
    with pytest.raises(HostError, match="is an encoder-decoder model"):
        cpu_host.run(refuse, str(tmp_path))
