"""How two servers tell that they have started from the same checkpoint."""

import os
import shutil

import pytest

from kvscrub.plugin.compat import weights
from tests.engines.weights import NEW, OLD

COMMIT = "a" * 40


def names_of(model, hub_cache=None):
    """Return whether a second server gets the same two names, and those names."""
    from huggingface_hub import constants
    from vllm.config import ModelConfig, VllmConfig

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
        config = object.__new__(VllmConfig)
        config.model_config = ModelConfig(model=str(model), skip_tokenizer_init=True)
        # vLLM puts the cached folder in place of the name only while it is offline.
        config.model_config.model = "me/tiny" if hub_cache else str(model)
        first, second = (
            (weights.identity_of_checkpoint(config), weights.sample_of_checkpoint(config))
            for _ in range(2)
        )
    return [one == other for one, other in zip(first, second, strict=True)], *first


def test_a_model_on_the_hub_is_known_by_its_commit_and_by_its_rows(cpu_host, tmp_path):
    repository = tmp_path / "models--me--tiny"
    snapshot = shutil.copytree(cpu_host.model(OLD), repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    _, _, sample = cpu_host.run(names_of, cpu_host.model(OLD))
    assert cpu_host.run(names_of, snapshot, tmp_path) == ([True, True], COMMIT, sample)
    assert cpu_host.run(names_of, cpu_host.model(NEW))[2] != sample


def test_files_whose_times_were_reset_are_known_only_by_their_rows(cpu_host, tmp_path):
    model = shutil.copytree(cpu_host.model(OLD), tmp_path / "model")
    os.utime(model / "model.safetensors", (0, 0))
    assert cpu_host.run(names_of, model)[0] == [False, True]


def test_a_file_that_cannot_be_read_leaves_the_sizes_and_times(cpu_host, tmp_path):
    model = shutil.copytree(cpu_host.model(OLD), tmp_path / "model")
    (model / "consolidated.safetensors").write_text("a pointer of Git LFS")
    are_stable, identity, sample = cpu_host.run(names_of, model)
    assert (are_stable, sample) == ([True, True], identity)
