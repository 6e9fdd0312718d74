"""The table of connectors, against this release's source and the manual."""

import ast

import pytest

from kvscrub.ascend.integration.connectors import CONNECTORS as OF_ASCEND
from kvscrub.plugin.compat.connectors import KNOWN_CONNECTORS
from tests import sources
from tests.engines.host import ROOT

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
    rows = [row.rpartition(".")[::2] for row in table if not row.startswith("lmcache.")]
    defined = [(module, name) for module, name in rows if sources.defines(module, name)]
    registered = registered_by(registry)
    assert len(registered) > 5

    def has_row(package, name):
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
