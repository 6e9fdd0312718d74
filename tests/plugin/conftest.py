import pytest


@pytest.fixture
def deployed(host):
    """The host's engine options, but on a GPU with the cache sized as vLLM sizes it by default."""
    options = dict(host.engine_defaults)
    if host.has_gpu:
        del options["kv_cache_memory_bytes"], options["num_gpu_blocks_override"]
    return options
