"""The table of connectors, against this release's source and the manual."""

import ast
from types import SimpleNamespace

import pytest

from kvscrub.ascend.integration.connectors import CONNECTORS as OF_ASCEND
from kvscrub.ascend.integration.connectors import DEFAULT_PULL_LEASE_SECONDS
from kvscrub.plugin.compat.connector_internals import LMCACHE_FLUSH
from kvscrub.plugin.compat.connector_table import KNOWN_CONNECTORS
from tests import sources
from tests.engines.host import ROOT
from tests.engines.releases import RELEASE

pytestmark = pytest.mark.hooks

VLLM = "vllm.distributed.kv_transfer.kv_connector"
needs_ascend = pytest.mark.skipif(
    not sources.VLLM_ASCEND_WHEEL.is_dir(), reason="no vllm-ascend is tested with this vLLM"
)
# These registered names stand for a class that is defined elsewhere, or under another name.
ALIASES = {"LMCacheMPConnector", "NixlConnector", "LMCacheConnectorV1"}


def registered_by(module):
    """The module and the class of each connector that a module's source registers."""
    calls = [
        [argument.value for argument in node.args]
        for node in ast.walk(ast.parse(sources.source_of(module)))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "KVConnectorFactory.register_connector"
        and all(isinstance(argument, ast.Constant) for argument in node.args)
    ]
    return {(module, name) for _, module, name in calls}


@pytest.mark.parametrize(
    ("registry", "table"),
    [
        pytest.param(f"{VLLM}.factory", KNOWN_CONNECTORS, id="vllm"),
        pytest.param(
            "vllm_ascend.distributed.kv_transfer.__init__",
            OF_ASCEND,
            id="vllm-ascend",
            marks=needs_ascend,
        ),
    ],
)
def test_every_registered_connector_has_a_row_that_names_its_real_class(registry, table):
    rows = [row.rpartition(".")[::2] for row in table if row.startswith("vllm")]
    defined = [(module, name) for module, name in rows if sources.defines(module, name)]
    registered = registered_by(registry)
    assert len(registered) > 5

    def has_row(package, name):
        if package.endswith(".kv_p2p.mooncake.connector") and name == "MooncakeConnector":
            name = "MooncakePullConnector"  # vllm-ascend 0.30 also registers it under this alias.
        if name in ALIASES:
            return any(row.startswith(name) for _, row in defined)
        return any(module.startswith(package) and row == name for module, row in defined)

    assert {connector for connector in registered if not has_row(*connector)} == set()


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        (f"{VLLM}.v1.base:KVConnectorBase_V1", "_kv_transfer_config"),
        (f"{VLLM}.v1.base:KVConnectorBase_V1", "bind_gpu_block_pool"),
        (f"{VLLM}.v1.moriio.moriio_connector:MoRIIOConnector", "mode"),
        (f"{VLLM}.v1.moriio.moriio_common:MoRIIOMode", "READ"),
        pytest.param(
            "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.ascend_store_connector"
            ":AscendStoreConnector",
            "use_layerwise",
            marks=needs_ascend,
        ),
    ],
)
def test_what_a_row_reads_from_a_connector_that_cannot_run_here_exists(owner, attribute):
    assert sources.defines(owner, attribute)


def test_the_manual_has_every_row():
    manual = (ROOT / "docs" / "connectors.md").read_text()
    names = {row.rpartition(".")[2] for row in [*KNOWN_CONNECTORS, *OF_ASCEND]}
    assert {name for name in names if f"`{name}`" not in manual} == set()


def test_vllms_copy_of_the_lmcache_connector_has_a_flush_in_just_the_releases_that_have_the_field():
    """No published LMCache imports with the copy in 0.36, so its row is checked in the source."""
    module = f"{VLLM}.v1.lmcache_mp_connector"
    has_flush = sources.defines(f"{module}:LMCacheMPConnectorUpstream", "handle_preemptions")
    assert has_flush == (LMCACHE_FLUSH in sources.source_of(module)) == (RELEASE >= (0, 36))
    assert sources.defines(module, "LMCacheMPConnectorMetadata")


@needs_ascend
def test_each_ascend_connector_that_frees_blocks_after_a_timeout_has_a_lease():
    package = "vllm_ascend.distributed.kv_transfer.kv_p2p"
    folder = sources.VLLM_ASCEND_WHEEL.joinpath(*package.split("."))
    expiring = [path for path in folder.rglob("*.py") if "Force freed expired" in path.read_text()]
    assert expiring
    for path in expiring:
        is_in_package = path.name == "pull_scheduler.py"
        module = "mooncake.connector.MooncakePull" if is_in_package else f"{path.stem}.Mooncake"
        assert OF_ASCEND[f"{package}.{module}Connector"].lease
    if (heartbeat := folder / "mooncake" / "heartbeat.py").exists():
        default = f"DEFAULT_KV_LEASE_DURATION = {DEFAULT_PULL_LEASE_SECONDS}\n"
        assert default in heartbeat.read_text()


def ascend_leases(extra):
    from vllm.config import KVTransferConfig

    connector = SimpleNamespace(
        _kv_transfer_config=KVTransferConfig(kv_connector_extra_config=extra)
    )
    rows = {name: row for name, row in OF_ASCEND.items() if not callable(row) and row.lease}
    return {name.rpartition(".")[2]: row.lease(connector, "id") for name, row in rows.items()}


@pytest.mark.parametrize(("extra", "seconds"), [({}, 120), ({"kv_lease_duration": 6}, 6)])
def test_an_ascend_lease_follows_its_settings(cpu_host, extra, seconds):
    timeout = {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": "200"}
    assert cpu_host.run(ascend_leases, extra, environment=timeout) == {
        "MooncakePullConnector": seconds,
        "MooncakeConnector": 200,
        "MooncakeD2RHConnectorV1": 200,
    }
