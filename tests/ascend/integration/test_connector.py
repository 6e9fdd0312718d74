"""Beside a connector, a load starts only when every write of the clear has landed."""

import pytest

from kvscrub.plugin.worker.connector import TransferOrder
from tests.ascend.engine import IS_V1, dense, hybrid

pytestmark = pytest.mark.npu_model("310P", "A2")

MODULE = "tests.ascend.connector"


def allow_connectors_on_310p(monkeypatch):
    """Every release refuses any connector there. Hide it from that check, for a later release."""
    if IS_V1:
        from vllm_ascend._310p.model_runner_310p import NPUModelRunner310 as runner_class
    else:
        from vllm_ascend._310p.worker.v2.model_runner import NPUModelRunner310V2 as runner_class
    name = "initialize_kv_cache_tensors" if IS_V1 else "_validate_config"
    check = getattr(runner_class, name)

    def check_without_connector(first, *args, **kwargs):
        with monkeypatch.context() as patches:
            patches.setattr(first.vllm_config if IS_V1 else first, "kv_transfer_config", None)
            return check(first, *args, **kwargs)

    monkeypatch.setattr(
        runner_class,
        name,
        check_without_connector if IS_V1 else staticmethod(check_without_connector),
    )


def stale_layers_when_a_load_starts(start, device, monkeypatch, config):
    from tests.ascend.connector import WatchedLoads
    from tests.ascend.npu_model.worker import blocks_by_group

    if device.soc == "310P":
        allow_connectors_on_310p(monkeypatch)
    engine = start(
        config,
        {"ORDERED_CONNECTORS": f"{MODULE}.WatchedLoads"},
        enable_prefix_caching=False,
        kv_transfer_config={
            "kv_connector": "WatchedLoads",
            "kv_connector_module_path": MODULE,
            "kv_role": "kv_consumer",
        },
    )
    assert engine.status["protected"]
    seen = []

    def look(tables):
        groups = zip(blocks_by_group(engine.runner), tables, strict=True)
        seen.append(
            {
                layer
                for tensors, block_ids in groups
                for (layer, _), blocks in tensors.items()
                if blocks[list(filter(None, block_ids))].any()
            }
        )

    monkeypatch.setattr(WatchedLoads, "on_load", look)
    device.has_late_memsets = True
    engine.serve([300])
    device.wait_for_event()
    (stale,) = seen
    return stale


@pytest.mark.parametrize("model", [dense, hybrid])
def test_a_loads_blocks_are_zero_when_it_starts(start, device, monkeypatch, model):
    assert stale_layers_when_a_load_starts(start, device, monkeypatch, model()) == set()


@pytest.mark.npu_model("310P")
def test_without_the_wait_the_memsets_would_land_after_it(start, device, monkeypatch):
    monkeypatch.setattr(TransferOrder, "make_loads_wait", lambda order: None)
    assert stale_layers_when_a_load_starts(start, device, monkeypatch, dense())
