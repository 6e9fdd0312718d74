"""A `worker_extension_cls` that plants faults."""

import torch

from tests.engines.nans import tensors_of

# With these, a Mamba layer's state fades slowly.
_VECTORS = {"A": -0.1, "dt_bias": -2, "bias": 0}


class Faults:
    @torch.inference_mode()
    def draw_weights(self, seed):
        """vLLM's dummy weights are so small that every prompt gets the same answer."""
        torch.manual_seed(seed)
        for name, weight in self.get_model().named_parameters():
            if weight.ndim > 1:
                weight.normal_(std=1.2 * weight.shape[-1] ** -0.5)
            else:
                weight.fill_(_VECTORS.get(name.rpartition(".")[2], 1))

    @torch.inference_mode()
    def shift_blocks(self):
        """Give each block its neighbour's bytes, as a wrong index would."""
        for blocks in _blocks_of(self.model_runner):
            blocks[1:] = blocks[1:].roll(1, 0)

    @torch.inference_mode()
    def fill_blocks_with_nan(self):
        for blocks in _blocks_of(self.model_runner):
            blocks[1:] = torch.nan

    def shift_loads(self):
        """From now on, an `OffloadingConnector` loads a prompt's first block into all of them."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        worker = get_kv_transfer_group().connector_worker
        start_kv_transfers = worker.start_kv_transfers

        def start_with_other_blocks(metadata):
            for job in metadata.load_jobs.values():
                ids = job.src_spec.block_ids
                ids[:] = ids[0]
            start_kv_transfers(metadata)

        worker.start_kv_transfers = start_with_other_blocks


def _blocks_of(runner):
    for layer in runner.compilation_config.static_forward_context.values():
        for tensor in tensors_of(layer):
            yield tensor.unflatten(0, (runner.kv_cache_config.num_blocks, -1))
