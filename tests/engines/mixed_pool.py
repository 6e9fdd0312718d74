"""A `worker_extension_cls` for a server with an `OffloadingConnector`."""

NAME = f"{__name__}.MixedPool"


class MixedPool:
    def mix_up_host_blocks(self):
        """Make the load after the next one read that one's host blocks, as a stale index would."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        worker, sources = get_kv_transfer_group().connector_worker, []
        start_kv_transfers = worker.start_kv_transfers

        def start_with_a_stale_index(metadata):
            for job in metadata.load_jobs.values():
                sources.append(job.src_spec.block_ids.copy())
                if len(sources) == 2:
                    job.src_spec.block_ids = sources[0]
            start_kv_transfers(metadata)

        worker.start_kv_transfers = start_with_a_stale_index
