"""A real vllm-ascend engine on the model of the device, and a checker of its cache bytes."""

import random
from collections import Counter
from dataclasses import dataclass, field

import torch
import transformers

import kvscrub
from kvscrub.harness.job import Job
from kvscrub.harness.tiny_model import gdn_hybrid_config
from tests.engines.releases import RELEASE
from tests.engines.scenarios import salted

IS_V1 = RELEASE < (0, 35)
"""Whether this release's default runner is V1."""
ATTENTION = "model.layers.1.self_attn.attn"
NUM_BLOCKS = 24
NEUTRAL_SCALE = 127
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "float16",
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 4,
    "num_gpu_blocks_override": NUM_BLOCKS,
}


def mtp(draft_tokens):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": draft_tokens}}


def hybrid(**changes):
    config = gdn_hybrid_config(64)
    config.update({"architectures": ["Qwen3NextForCausalLM"], **changes})
    return config


def dense(**changes):
    sizes = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 64, "head_dim": 128}
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"], **sizes | shape | changes)


def job_on(device, scratch):
    flags = [
        f"--worker-cls=tests.ascend.npu_model.worker.Worker{device.soc}",
        "--load-format=dummy",
        "--enforce-eager",
        *(["--num-gpu-blocks-override=64"] if device.soc == "A2" else []),
    ]
    return Job(engine_flags=flags, interpreted=False, scratch=str(scratch))


@dataclass
class Step:
    received: list
    """The new ids of each cache group."""
    calls: Counter


@dataclass
class CacheReport:
    steps: list = field(default_factory=list)
    stale: set = field(default_factory=set)
    """Layers in which a block held a non-zero byte when their group received it."""
    damaged: set = field(default_factory=set)
    """Layers in which a block changed although the pool had not handed it out."""
    cleared_for_others: set = field(default_factory=set)
    """Layers in which a block changed that another group received."""
    lost_scales: set = field(default_factory=set)
    """Layers in which a block lacked its static MXFP scales when their group received it."""
    prefix_hits: int = 0
    preemptions: int = 0

    @property
    def handed_out(self):
        return [block for step in self.steps for group in step.received for block in group]


class Engine:
    """Compares every layer's own tensors around each step's update, with none of the product."""

    def __init__(self, device, folder, **options):
        from vllm import LLM

        from tests.ascend.npu_model import worker

        self._device, self._worker = device, worker
        worker_class = f"{worker.__name__}.Worker{device.soc}"
        self.llm = LLM(str(folder), worker_cls=worker_class, **OPTIONS | options)
        core = self.llm.llm_engine.engine_core.engine_core
        self.scheduler = core.scheduler
        self.runner = core.model_executor.driver_worker.worker.model_runner
        self.layers = self.runner.compilation_config.static_forward_context
        self.pool = core.scheduler.kv_cache_manager.block_pool
        self._new_ids = set()
        self._report = CacheReport()

        get_new_blocks, method = self.pool.get_new_blocks, worker.update_method(self.runner)
        update = getattr(self.runner, method)
        self.pool.get_new_blocks = lambda count: self._note(get_new_blocks(count))
        setattr(self.runner, method, lambda output: self._watch(update, output))

    @property
    def status(self):
        (status,) = kvscrub.status(self.llm)
        return status

    @property
    def zeroer_details(self):
        details = self.status["details"].items()
        return {key: text for key, text in details if not key.startswith(("nan_", "checksums"))}

    @property
    def zeroer(self):
        return vars(self.runner).get("kv_block_zeroer") or vars(self.runner).get("_kv_block_zeroer")

    @property
    def attention_groups(self):
        groups = self.runner.kv_cache_config.kv_cache_groups
        return [i for i, group in enumerate(groups) if "self_attn" in group.layer_names[0]]

    def stock_zeroer(self):
        """The one that vllm-ascend builds for this cache, whatever its gates say."""
        kept = vars(self.runner).copy()
        type(self.runner)._init_kv_zero_meta(self.runner)
        stock, stock.enabled = self.zeroer, True
        self.runner.__dict__ = kept
        return stock

    def blocks(self):
        self._device.drain()
        return self._worker.blocks_by_group(self.runner)

    @torch.inference_mode()
    def poison(self):
        for group in self.blocks():
            for blocks in group.values():
                blocks[1:] = 0xFF

    def serve(self, lengths=(300, 1, 600, 40) * 4, new_tokens=3, seed=0, salt=None):
        """By default, enough requests that blocks pass from group to group."""
        from vllm import SamplingParams

        self._report = CacheReport()
        draw = random.Random(seed).choices
        prompts = [salted(draw(range(9, 999), k=length), salt) for length in lengths]
        greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        outputs = self.llm.generate(prompts, greedy, use_tqdm=False)
        self._report.prefix_hits = sum(output.num_cached_tokens or 0 for output in outputs)
        return self._report

    def shutdown(self):
        self.llm.llm_engine.engine_core.shutdown()

    def _note(self, blocks):
        self._new_ids.update(block.block_id for block in blocks)
        return blocks

    def _has_scales(self, layer, block_ids):
        cache = self.layers[layer].kv_cache
        return all(
            self._worker.as_blocks(cache[position], NUM_BLOCKS)[block_ids].eq(NEUTRAL_SCALE).all()
            for position in self._worker.static_positions(self.layers[layer])
        )

    def _watch(self, update, output):
        before = [{key: blocks.clone() for key, blocks in group.items()} for group in self.blocks()]
        tables = [table for _, table in self._worker.tables_in(output)]
        copies = getattr(output, "kv_cache_block_copies", None) or ()
        copied = {copy.dst_block_id for copy in copies}
        with self._device.counting() as calls:
            update(output)

        received = [
            sorted(self._new_ids & {block for table in tables for block in table[group]} - copied)
            for group in range(len(before))
        ]
        report = self._report
        report.steps.append(Step(received, calls))
        report.preemptions += len(output.preempted_req_ids or ())
        for own, old, new in zip(received, before, self.blocks(), strict=True):
            for (layer, position), blocks in new.items():
                differs = (blocks != old[layer, position]).flatten(1).any(1)
                changed = set(differs.nonzero().flatten().tolist())
                if blocks[own].any():
                    report.stale.add(layer)
                if not self._has_scales(layer, own):
                    report.lost_scales.add(layer)
                if changed - self._new_ids:
                    report.damaged.add(layer)
                if changed & self._new_ids - set(own) - copied:
                    report.cleared_for_others.add(layer)
        self._new_ids.clear()
