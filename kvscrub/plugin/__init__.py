"""The vLLM plugin.

The engine decides and the workers follow. `engine` sends each worker the settings, and once all
of them can clear every layer, has `scheduler` list each block that the pool hands out. `worker`
puts a zeroer for those blocks where the model runner keeps its own. `releases` holds all
that differs between vLLM's releases, with the cures for faults that zeroing cannot reach.

An operator's calls run from the caller (`status`, `reset`, `audit`, or `routes` for a server)
through the engine (`pausing`, `resetter`, `auditor`) to the workers.
"""

from kvscrub.plugin.settings import Mode, Settings

NOT_LOADED = (
    "the plugin is not loaded, either because KVSCRUB_MODE is off or because VLLM_PLUGINS is set "
    "and does not list kvscrub"
)

_registered = False


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    global _registered
    if _registered or Settings.from_environment().mode is Mode.OFF:
        return
    # Here, because vLLM only logs an entry point that fails to import, but stops if a call fails.
    from kvscrub.plugin import engine, patching, worker
    from kvscrub.plugin.releases import draft_groups

    patching.when_imported("vllm.v1.engine.core", engine.patch)
    patching.when_imported("vllm.v1.worker.worker_base", worker.patch)
    patching.when_imported(draft_groups.PLANNER, draft_groups.patch)
    _registered = True


def is_registered() -> bool:
    return _registered
