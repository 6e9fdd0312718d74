"""vLLM's real planner and scheduler over a list of layers' caches, with no worker and no model."""

import itertools
from pathlib import Path

import torch

from kvscrub.harness.tiny_model import gdn_hybrid_config
from tests.engines import scenarios

BLOCK = 16
DRAFTS = 3


def make_config(folder, layout="LBNHC", drafts=DRAFTS, speculation=(), **options):
    """A hybrid with an MTP drafter and prefix caching. Its own layers are never built.

    `speculation` is applied afterwards, so that another method needs no checkpoint of its own.
    """
    from vllm import EngineArgs

    scenarios.prepare_vllm()
    model = gdn_hybrid_config(64)
    model.architectures = ["Qwen3NextForCausalLM"]
    model.save_pretrained(Path(folder))
    mtp = {"method": "mtp", "num_speculative_tokens": drafts}
    config = EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        dtype="float16",
        max_model_len=1024,
        block_size=BLOCK,
        num_gpu_blocks_override=8000,
        enable_prefix_caching=True,
        speculative_config=mtp if drafts else None,
        **{"max_num_batched_tokens": 1024} | options,
    ).create_engine_config()
    if drafts:
        vars(config.speculative_config).update(speculation)
    cache = config.cache_config
    cache.enable_prefix_caching, cache.mamba_cache_mode = True, "align"
    cache.mamba_block_size = BLOCK
    if hasattr(cache, "kv_cache_layout"):
        cache.kv_cache_layout = layout
    return config


def make_spec(kind, config):
    from vllm.v1 import kv_cache_interface as specs

    attention = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 32, "dtype": torch.float16}
    narrow = attention | {"num_kv_heads": 1}
    return {
        "attention": lambda: specs.FullAttentionSpec(**attention),
        "narrow": lambda: specs.FullAttentionSpec(**narrow),
        "one_head": lambda: specs.FullAttentionSpec(**narrow | {"head_size": 64}),
        "window": lambda: specs.SlidingWindowSpec(**attention, sliding_window=2 * BLOCK),
        "compressed": lambda: specs.MLAAttentionSpec(**narrow, tokens_per_state=4),
        "ring": lambda: specs.CircularBufferSpec(**narrow | {"block_size": 8}, head_size_v=0),
        "state": lambda: specs.MambaSpec(
            block_size=BLOCK,
            shapes=((3, 64), (2, 16, 16)),
            dtypes=(torch.float16, torch.float32),
            page_size_padded=4096,
            mamba_cache_mode="align",
            num_speculative_blocks=config.num_speculative_tokens,
        ),
    }[kind]()


def plan(config, *stages):
    """Each pipeline stage maps its layers' names to kinds of cache. Gives each its config."""
    from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
    from vllm.v1.engine import core

    register_all_kvcache_specs(config)
    specs = [{name: make_spec(kind, config) for name, kind in stage.items()} for stage in stages]
    arguments = [config, specs, [1 << 30] * len(stages)]
    if hasattr(core, "get_global_kv_cache_groups"):
        arguments.append(core.get_global_kv_cache_groups(config, specs))
    return core.get_kv_cache_configs(*arguments)


class Scheduling:
    """Serves requests one at a time, and answers every step with a token."""

    def __init__(self, config, *stages):
        from vllm.utils.hashing import sha256
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.engine import core
        from vllm.v1.structured_output import StructuredOutputManager

        planned = core.generate_scheduler_kv_cache_config(plan(config, *stages))
        config.cache_config.num_gpu_blocks = planned.num_blocks
        block_size, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(planned, config)
        self.groups = planned.kv_cache_groups
        self._scheduler = Scheduler(
            vllm_config=config,
            kv_cache_config=planned,
            structured_output_manager=StructuredOutputManager(config),
            block_size=block_size,
            hash_block_size=hashed,
        )
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(hashed, sha256)
        self._names = map(str, itertools.count())

    def serve(self, prompt):
        """The tokens that the prefix hit claims, and those that its attention blocks hold."""
        from vllm import SamplingParams
        from vllm.v1.kv_cache_interface import FullAttentionSpec
        from vllm.v1.outputs import ModelRunnerOutput
        from vllm.v1.request import Request

        name, scheduler = next(self._names), self._scheduler
        one_token = SamplingParams(max_tokens=1, ignore_eos=True)
        request = Request(name, list(prompt), one_token, None, block_hasher=self._hasher)
        hit, claimed, *_ = scheduler.kv_cache_manager.get_computed_blocks(request)
        held = min(
            len(blocks) * group.kv_cache_spec.block_size
            for blocks, group in zip(hit.blocks, self.groups, strict=True)
            if isinstance(group.kv_cache_spec, FullAttentionSpec)
        )
        scheduler.add_request(request)
        while scheduler.has_unfinished_requests():
            step = scheduler.schedule()
            tokens = [7] if request.num_computed_tokens >= request.num_tokens else []
            scheduler.update_from_output(step, ModelRunnerOutput([name], {name: 0}, [tokens]))
        return claimed, held
