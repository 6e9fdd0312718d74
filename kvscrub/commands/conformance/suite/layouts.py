"""Cache layouts for the contract tests. Each takes an arena and returns views of six blocks."""

import torch

from kvscrub import CacheView

BLOCKS = 6
ARENA_BYTES = 1 << 20
LAYOUTS = {}


def layout(function):
    LAYOUTS[function.__name__] = function
    return function


@layout
def dense_layers(arena):
    return [arena.view((6, 2, 16, 8), offset=at, dtype=torch.bfloat16) for at in (0, 3072, 8192)]


@layout
def pages_longer_than_a_tile(arena):
    return [arena.view((6, 40_000))]


@layout
def packed_with_gaps(arena):
    return [arena.view((6, 64, 584), (149_760, 584, 1), offset=n * 37_440) for n in range(4)]


@layout
def unequal_pages(arena):
    return [arena.view((6, 64, 132)), arena.view((6, 64, 656), offset=6 * 64 * 132)]


@layout
def rows_per_block_differ(arena):
    return [arena.view((12, 48)), arena.view((6, 48), offset=1024)]


@layout
def padded_rows_in_split_blocks(arena):
    return [arena.view((18, 40), (64, 1))]


@layout
def spare_rows_after_the_last_block(arena):
    return [CacheView(arena.view((17, 32)), rows_per_block=2)]


@layout
def narrow_view_before_wide_at_one_address(arena):
    return [arena.view((6, 64), (512, 1)), arena.view((6, 448), (512, 1))]


@layout
def keys_and_values_outermost(arena):
    return [CacheView(arena.view((2, 6, 4, 8), dtype=torch.float16), block_dim=1)]


@layout
def blocks_innermost(arena):
    return [CacheView(arena.view((5, 6), dtype=torch.float32), block_dim=-1)]


@layout
def heads_outside_blocks(arena):
    return [arena.view((3, 6, 4, 8), dtype=torch.float16).permute(1, 0, 2, 3)]


@layout
def interleaved_keys_and_values(arena):
    both = arena.view((12, 2, 16, 4), dtype=torch.float16)
    return [both[:, 0], both[:, 1]]


@layout
def every_other_element(arena):
    return [arena.view((6, 10), dtype=torch.int16)[:, ::2]]


@layout
def broadcast_dimension(arena):
    return [arena.view((6, 7, 32), (48, 0, 1))]


@layout
def state_overlaid_on_attention(arena):
    return [
        arena.view((6, 3, 64), (2048, 64, 1), dtype=torch.bfloat16),
        arena.view((6, 2, 16, 16), (1024, 256, 16, 1), offset=384, dtype=torch.float32),
        arena.view((6, 10), (4096, 1), offset=3000),
        arena.view((6, 16, 32), (2048, 32, 1), dtype=torch.float16),
    ]


@layout
def odd_start_and_stride(arena):
    return [arena.view((6, 16_391), (16_397, 1), offset=3)]


@layout
def pages_inside_one_vector(arena):
    return [arena.view((6, 3), (5, 1), offset=1)]


@layout
def page_that_spills_into_a_second_tile_for_some_blocks(arena):
    return [arena.view((6, 16_320), (16_432, 1))]


@layout
def different_strides_interleaved(arena):
    return [arena.view((6, 8), (100, 1)), arena.view((6, 8), (200, 1), offset=50)]


@layout
def one_view_a_page_behind_another(arena):
    return [arena.view((6, 16), (64, 1)), arena.view((6, 16), (64, 1), offset=64 + 32)]


@layout
def many_dtypes(arena):
    dtypes = [torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.float64, torch.complex64]
    return [arena.view((6, 5), offset=256 * n, dtype=dtype) for n, dtype in enumerate(dtypes)]
