"""Asks vLLM's own dispatcher which graph each step would replay, where none can be captured.

The step is put to two data-parallel ranks, which agree over a real process group: this engine's,
and a peer with an ordinary decode batch. Then the step runs eagerly, up to the layers that use the
cache: interpreted, they are slow. Every token comes out as 0, so every draft is accepted.
"""

import copy
import functools
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

CAPTURED_ROWS = (1, 2, 4)


@dataclass
class Step:
    graph: str
    peers_graph: str
    builder_sees_prefill: bool = False
    drafter_sees_decode_batch: bool | None = None
    """In V2, whose drafter chooses a graph for the same batch."""
    rows: list = field(default_factory=list)
    """For each request, its tokens with state, and its tokens in this step."""


class GraphSpy:
    def __init__(self):
        self.steps = []
        self._local = threading.local()

    @contextmanager
    def on_next_engine(self, adjust=id):
        """Attaches after vLLM's warm-up, when the graphs would have been captured."""
        from vllm.model_executor.layers.attention import Attention
        from vllm.model_executor.layers.logits_processor import LogitsProcessor
        from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

        from kvscrub.harness.interpreter.worker import InterpreterWorker

        def nothing(layer, hidden_states, *args, **kwargs):
            return torch.zeros_like(hidden_states)

        def token_zero(processor, head, hidden_states, *args, **kwargs):
            return hidden_states.new_zeros(len(hidden_states), processor.vocab_size)

        warm_up = InterpreterWorker.compile_or_warm_up_model

        def warm_up_and_attach(worker):
            result = warm_up(worker)
            adjust(worker.vllm_config)
            self.attach(worker.model_runner, patches)
            return result

        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(InterpreterWorker, "compile_or_warm_up_model", warm_up_and_attach)
            patches.setattr(MambaMixer2, "forward", nothing)
            patches.setattr(Attention, "forward", nothing)
            patches.setattr(LogitsProcessor, "forward", token_zero)
            yield

    def attach(self, runner, patches):
        from vllm.config import CUDAGraphMode

        self._width = 1 + runner.vllm_config.num_speculative_tokens
        config = runner.compilation_config
        config.cudagraph_mode = self._mode = CUDAGraphMode.FULL_DECODE_ONLY
        config.cudagraph_capture_sizes = [rows * self._width for rows in CAPTURED_ROWS]
        config.max_cudagraph_capture_size = config.cudagraph_capture_sizes[-1]
        config.decode_cudagraph_capture_request_sizes = list(CAPTURED_ROWS)

        store = dist.HashStore()
        self._groups = _on_both_ranks(lambda rank: dist.ProcessGroupGloo(store, rank, 2))
        is_v2 = hasattr(runner, "update_requests")
        (self._attach_to_v2 if is_v2 else self._attach_to_v1)(runner, patches)
        for groups in runner.attn_groups:
            for group in groups:
                if type(group.kv_cache_spec).__name__ == "MambaSpec":
                    self._watch_builder(group.get_metadata_builder(0))

    def _attach_to_v1(self, runner, patches):
        from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher
        from vllm.v1.worker import dp_utils

        patches.setattr(dp_utils, "get_dp_group", lambda: self._local.group)
        dispatcher = CudagraphDispatcher(runner.vllm_config)
        dispatcher.initialize_cudagraph_keys(self._mode, self._width)
        choose = runner._determine_batch_execution_and_padding
        decode_batch = {
            "num_tokens": self._width,
            "num_reqs": 1,
            "num_scheduled_tokens_np": np.array([self._width]),
            "max_num_scheduled_tokens": self._width,
            "use_cascade_attn": False,
        }

        def choose_on(rank, batch):
            twin = copy.copy(runner)
            twin.cudagraph_dispatcher, twin.vllm_config = dispatcher, copy.copy(runner.vllm_config)
            parallel = copy.copy(runner.parallel_config)
            parallel.data_parallel_size, parallel.data_parallel_rank = 2, rank
            twin.parallel_config = twin.vllm_config.parallel_config = parallel
            return choose.__func__(twin, **(decode_batch if rank else batch))[0]

        @functools.wraps(choose)
        def spy(**batch):
            self._agree(lambda rank: choose_on(rank, batch))
            return choose(**batch)

        runner._determine_batch_execution_and_padding = spy

    def _attach_to_v2(self, runner, patches):
        from vllm.platforms import current_platform
        from vllm.v1.worker.gpu import dp_utils, model_runner
        from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

        patches.setattr(dp_utils, "get_dp_group", lambda: self._local.group)
        patches.setattr(type(current_platform), "get_global_graph_pool", lambda self: None)
        takes_many_widths = "decode_query_lens" in inspect.signature(CudaGraphManager).parameters
        width = {self._width: max(CAPTURED_ROWS)} if takes_many_widths else self._width
        manager = CudaGraphManager(runner.vllm_config, runner.device, self._mode, width)
        manager._graphs_captured = True
        choose = model_runner.dispatch_cg_and_sync_dp

        def spy(own_manager, *arguments, **options):
            batches = [arguments[:3], (1, self._width, self._width)]
            self._agree(lambda rank: choose(manager, *batches[rank], 2, rank)[0].cg_mode)
            return choose(own_manager, *arguments, **options)

        def drafters_spy(own_manager, rows, tokens, *arguments, **options):
            step = self.steps[-1]
            if step.drafter_sees_decode_batch is None:
                uniform_count = options.get("uniform_token_count", *arguments[:1])
                step.drafter_sees_decode_batch = uniform_count is not None
            return choose(own_manager, rows, tokens, *arguments, **options)

        patches.setattr(model_runner, "dispatch_cg_and_sync_dp", spy)
        for drafter_class in type(runner.speculator).__mro__:
            if hasattr(module := inspect.getmodule(drafter_class), "dispatch_cg_and_sync_dp"):
                patches.setattr(module, "dispatch_cg_and_sync_dp", drafters_spy)

    def _agree(self, choose_on):
        def as_member(rank):
            group = self._groups[rank]
            self._local.group = SimpleNamespace(
                device="cpu",
                device_group=group,
                cpu_group=group,
                cpu_all_reduce_=functools.partial(dist.all_reduce, group=group),
            )
            return choose_on(rank).name

        self.steps.append(Step(*_on_both_ranks(as_member)))

    def _watch_builder(self, builder):
        build = builder.build

        def build_and_note(common_prefix_len, common_attn_metadata, **options):
            metadata = build(common_prefix_len, common_attn_metadata, **options)
            step, common = self.steps[-1], common_attn_metadata
            step.builder_sees_prefill |= metadata.num_prefills > 0
            tokens = common.query_start_loc_cpu.diff()
            step.rows = list(zip((common.seq_lens - tokens).tolist(), tokens.tolist(), strict=True))
            return metadata

        builder.build = build_and_note


def _on_both_ranks(work):
    with ThreadPoolExecutor(2) as ranks:
        return list(ranks.map(work, (0, 1)))
