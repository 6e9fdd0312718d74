"""A `worker_extension_cls` for a server with offloading, whose one worker is in its engine core."""

NAME = f"{__name__}.MixedPool"


class MixedPool:
    def mix_up_host_blocks(self):
        """Make the load after the next one read that one's host blocks, as a stale index would."""
        from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

        prepare_load, sources = CPUOffloadingManager.prepare_load, []

        def prepare_stale_load(*args, **kwargs):
            sources.append(source := prepare_load(*args, **kwargs))
            if len(sources) == 2:
                source.block_ids[:] = sources[0].block_ids
            return source

        CPUOffloadingManager.prepare_load = prepare_stale_load
