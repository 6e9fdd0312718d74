"""Cache layouts that only large models bring, built from vLLM's own specs and views."""

from types import SimpleNamespace

import torch

import kvscrub
from kvscrub.plugin.compat.runner import VllmRunnerAdapter
from kvscrub.plugin.compat.safe_classes import limits_for_unknown_classes
from kvscrub.plugin.compat.views import layer_specs
from tests.engines.releases import needs_0_35, needs_0_36

BLOCKS, BLOCK_SIZE, KERNEL_BLOCK_SIZE = 4, 256, 64


def caches_after_clearing_block_1(spec, kernel_block_size):
    """Two layers in one allocation of ones. Returns their tensors and their attention group."""
    from vllm.v1 import kv_cache_interface as interface
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
    from vllm.v1.worker.utils import AttentionGroup, map_kv_caches_to_kernel_blocks

    assert not limits_for_unknown_classes([spec], "cpu")
    names, page = ["first", "second"], spec.page_size_bytes
    memory = torch.ones(BLOCKS * len(names) * page, dtype=torch.int8)
    placement = interface.KVCacheTensor(
        size=len(memory), layers=names, layer_stride=page, block_stride=len(names) * page
    )
    layout = interface.KVCacheLayout.BLHNC
    views = interface.create_kv_cache_views(memory, spec, BLOCKS, layout, placement, BLOCK_SIZE)
    caches = dict(zip(names, views, strict=True))
    splitter = AttentionGroup(TritonAttentionBackend, names, spec, 0, kernel_block_size)
    bound_to_layers = map_kv_caches_to_kernel_blocks(caches, [splitter])

    group = interface.KVCacheGroup(dict.fromkeys(names, spec), None, BLOCK_SIZE)
    runner = SimpleNamespace(
        kv_cache_config=interface.KVCacheConfig(BLOCKS, [placement], [group]),
        kv_caches_by_layer=caches,
        kernel_block_sizes=[BLOCK_SIZE],
        attn_groups=[[splitter]],
        speculator=None,
        device=memory.device,
    )
    adapter = VllmRunnerAdapter(runner, layer_specs(runner.kv_cache_config), rebound_layers=())
    kvscrub.create_zeroer(adapter.cache_views(), BLOCKS).zero_block_ids([1])
    return list(bound_to_layers.values()), splitter


def nonzero_bytes_by_layer_and_block_after_clearing_block_1():
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    # DeepSeek V4's compressed cache: rows of 584 bytes, in pages padded to a multiple of 576.
    spec = MLAAttentionSpec(
        block_size=BLOCK_SIZE,
        num_kv_heads=1,
        head_size=512,
        dtype=torch.uint8,
        tokens_per_state=2,
        state_content_bytes=584,
        alignment=576,
    )
    caches, splitter = caches_after_clearing_block_1(spec, KERNEL_BLOCK_SIZE)
    firsts = [block * splitter.kernel_block_stride for block in range(BLOCKS)]
    rows = BLOCK_SIZE // KERNEL_BLOCK_SIZE
    return [
        [int(cache[first : first + rows].count_nonzero()) for first in firsts] for cache in caches
    ]


@needs_0_35
def test_a_packed_page_whose_kernel_blocks_reach_into_its_padding(cpu_host):
    whole = 128 * 584
    counts = cpu_host.run(nonzero_bytes_by_layer_and_block_after_clearing_block_1)
    assert counts == [[whole, 0, whole, whole]] * 2


def nonzero_bytes_in_each_part_of_an_nvfp4_cache():
    from vllm.v1.attention.backends.flashinfer import FlashInferBackend
    from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

    plain = AttentionSpec(
        block_size=BLOCK_SIZE,
        num_kv_heads=2,
        head_size=128,
        dtype=torch.uint8,
        kv_quant_mode=get_kv_quant_mode("nvfp4"),
    )
    spec = FlashInferBackend.customize_spec(plain)
    caches, _ = caches_after_clearing_block_1(spec, BLOCK_SIZE)
    return [
        {name: part.count_nonzero((1, 2, 3)).tolist() for name, part in spec.split(cache).items()}
        for cache in caches
    ]


@needs_0_36
def test_an_nvfp4_block_loses_its_values_and_its_scales(cpu_host):
    values = 2 * BLOCK_SIZE * 128
    data, scales = ([size, 0, size, size] for size in (values // 2, values // 16))
    layer = {"k_data": data, "k_scale": scales, "v_data": data, "v_scale": scales}
    assert cpu_host.run(nonzero_bytes_in_each_part_of_an_nvfp4_cache) == [layer] * 2
