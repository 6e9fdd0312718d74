import pytest


def layer_types_for_an_older_vllm():
    from vllm.model_executor.models import granitemoehybrid

    from kvscrub.bench.models import hybrid_config
    from kvscrub.harness.tiny_model import overrides_for

    config = hybrid_config(tiny=False)
    with pytest.MonkeyPatch.context() as patches:
        known = dict.fromkeys(["mamba", "attention"])
        patches.setattr(granitemoehybrid, "ALL_DECODER_LAYER_TYPES", known)
        return overrides_for(config).get("layer_types", config.layer_types)


def test_an_older_vllm_gets_a_type_that_it_knows_for_every_layer(cpu_host):
    assert cpu_host.run(layer_types_for_an_older_vllm) == (["mamba"] * 6 + ["attention"]) * 4
