"""Whether the plugin has patched vLLM in this process."""

NOT_LOADED = (
    "the plugin is not loaded, either because KVSCRUB_MODE is off or because VLLM_PLUGINS is set "
    "and does not list kvscrub"
)

_registered = False


def mark_registered() -> None:
    global _registered
    _registered = True


def is_registered() -> bool:
    return _registered
