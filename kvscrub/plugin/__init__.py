"""The vLLM plugin. `docs/architecture.md` follows a step and a reset through it.

| Folder        | What it holds                                                                |
|---------------|------------------------------------------------------------------------------|
| `frontend`    | What runs in the caller's process: status, reset, audit, routes and metrics  |
| `engine`      | What runs in the engine core's process: start-up, block tracking and pausing |
| `worker`      | What runs in each worker's process: its zeroer, sleep, and reading the cache |
| `messages`    | The calls between those three, and the types that they carry                 |
| `compat`      | What kvscrub needs from vLLM, and how each release spells it                 |
| `workarounds` | Fixes for faults in vLLM that zeroing cannot cure                            |
"""

from contextlib import suppress

from kvscrub.integration.attributes import MissingHookError
from kvscrub.plugin import registration
from kvscrub.plugin.compat.ray_actors import copy_to_ray_actors
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.strict import StrictModeError
from kvscrub.plugin.settings import (
    STRICT,
    Mode,
    Settings,
    describe_misspelt_names,
    names_for_engines,
    read_mode_and_strict,
)


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    settings = Settings.from_environment()
    if settings.strict and (misspelt := describe_misspelt_names()):
        raise StrictModeError(misspelt)
    if settings.mode is Mode.OFF:
        _, is_strict_set = read_mode_and_strict()
        if is_strict_set:
            logger.warning(
                "kvscrub is NOT protecting: KVSCRUB_MODE is off, which overrides %s.", STRICT
            )
        # An engine in a Ray actor must be off too, and `off` must work with any release of vLLM.
        with suppress(ImportError, MissingHookError):
            copy_to_ray_actors(names_for_engines(with_vendors=False))
        return
    if registration.is_registered():
        return
    copy_to_ray_actors(names_for_engines(with_vendors=True))
    # vLLM only logs an entry point that fails to import, but it stops if the call fails. So
    # import here, where an error stops start-up.
    from kvscrub.plugin.compat.entry_points import RESPONSES, patch_class
    from kvscrub.plugin.engine.startup import patch_engine
    from kvscrub.plugin.frontend.conversations import track_conversations
    from kvscrub.plugin.frontend.errors.outputs import show_errors_to_callers
    from kvscrub.plugin.frontend.media import keep_media_apart
    from kvscrub.plugin.frontend.polling import patch_async_llm
    from kvscrub.plugin.patching import when_imported
    from kvscrub.plugin.workarounds.aborts import patch_output_processor
    from kvscrub.plugin.workarounds.block_hashes import patch_extra_keys, patch_image_loader
    from kvscrub.plugin.workarounds.draft_groups import patch_planner
    from kvscrub.plugin.worker.hooks import patch_worker

    when_imported("vllm.v1.engine.core", patch_engine)
    when_imported("vllm.v1.worker.worker_base", patch_worker)
    when_imported("vllm.v1.core.kv_cache_utils", patch_planner)
    when_imported("vllm.v1.core.kv_cache_utils", patch_extra_keys)
    when_imported("vllm.multimodal.media.image", patch_image_loader)
    when_imported("vllm.v1.engine.async_llm", patch_async_llm)
    when_imported("vllm.v1.engine.output_processor", patch_output_processor)
    show_errors_to_callers()
    keep_media_apart()
    patch_class(RESPONSES, track_conversations)
    registration.mark_registered()
