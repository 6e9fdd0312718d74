"""`vllm serve` under the interpreter, fast enough for the hundreds of requests of a check."""

import sys

from tests.engines.scenarios import allowing_asynchronous_scheduling, prepare_vllm


def write_cache_with_torch():
    """Interpreted, vLLM's kernel takes milliseconds for each token in each layer."""
    from vllm.v1.attention.backends import triton_attn

    def write(key, value, key_cache, value_cache, slots, *unused):
        rows = (slots >= 0).nonzero()[:, 0]
        place = slots[rows] // key_cache.shape[1], slots[rows] % key_cache.shape[1]
        key_cache[place], value_cache[place] = key[rows], value[rows]

    triton_attn.triton_reshape_and_cache_flash = write


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    # The engine is forked, so it inherits all of this.
    prepare_vllm()
    write_cache_with_torch()
    with allowing_asynchronous_scheduling({"async_scheduling": "--async-scheduling" in sys.argv}):
        main()
