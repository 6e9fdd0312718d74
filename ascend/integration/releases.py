"""What differs between the runners of vllm-ascend 0.23 (V1) and 0.35 (V2)."""

from collections.abc import Callable, Collection, Iterator, Sequence

from kvscrub.ascend.integration import probes
from kvscrub.ascend.integration.protocols import LayerCache
from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import AttentionLayerBase, ModelRunner


def zeroer_attribute(runner: ModelRunner) -> str:
    """Return the name of the attribute in which the runner keeps its zeroer."""
    if probes.V2_ZEROER.exists_on(runner):
        return probes.V2_ZEROER.name
    require(runner, "_zero_block_ids")
    return "_kv_block_zeroer"


def layer_cache(runner: ModelRunner, layer_name: str, is_rebound: bool) -> LayerCache:
    """Prefer the runner's record, because some of 0.35's layers keep only a part of their cache."""
    recorded = probes.CACHES_BY_LAYER.read(runner) or {}
    if layer_name in recorded and not is_rebound:
        return recorded[layer_name]
    layer = runner.compilation_config.static_forward_context[layer_name]
    cache: LayerCache = require(layer, "kv_cache")
    return cache


def static_components(
    layer: AttentionLayerBase, cache: LayerCache, cache_dtype: str
) -> Collection[int]:
    """Return the positions in a layer's cache that hold constants from the checkpoint.

    0.30 keeps its MXFP V scales in the last of four tensors, and does not declare that.
    """
    if (declared := probes.STATIC_COMPONENTS.read(layer)) is not None:
        return declared
    return [3] if cache_dtype == "mxfp8" and isinstance(cache, Sequence) and len(cache) == 4 else []


def kernel_block_size(entry: int | list[int]) -> int:
    """0.23 lists several candidate sizes for a group, and uses the first."""
    return entry if isinstance(entry, int) else entry[0]


def unsafe_features(runner: ModelRunner) -> Iterator[str]:
    """Describe each feature in use that keeps a request's data outside its blocks."""
    if _is_0_35_or_later(runner):
        require(runner, probes.SPARSE_KV_OFFLOAD.name)
        require(runner, probes.KVPP.name)
    if probes.SPARSE_KV_OFFLOAD.read(runner) is not None:
        yield "sparse KV offload keeps part of the cache on the host"
    if (kvpp := probes.KVPP.read(runner)) is not None and kvpp.scheduler is not None:
        yield "KVPP moves layers' caches through buffers that a clear could race"
    if probes.HAMMING_SPARSE.read(runner):
        yield "Hamming sparse attention keeps hashes of the keys outside the cache"


def keep_step_ids_on_310p(runner: ModelRunner) -> None:
    """Override the method by which 0.35's 310P runner drops the ids of most models' steps."""
    gate = probes.ZEROING_GATE_310P.name
    if _is_0_35_or_later(runner):
        require(runner, gate)
    vars(runner)[gate] = lambda kv_cache_config: True


def clear_after_state_copies(
    runner: ModelRunner, zero_block_ids: Callable[[list[int]], None]
) -> None:
    """Make 0.23's runner wait for the last step's copies of recurrent state before it clears.

    It copies on a second stream, and waits only after the next clear. By then a finished
    request's blocks can belong to another request, and the copy would land on the zeros.
    """
    copies_done = probes.STATE_COPY_EVENT.read(runner)
    if copies_done is None:
        return

    def wait_and_clear(block_ids: list[int]) -> None:
        copies_done.synchronize()
        zero_block_ids(block_ids)

    require(runner, "_zero_block_ids")
    vars(runner)["_zero_block_ids"] = wait_and_clear


def _is_0_35_or_later(runner: ModelRunner) -> bool:
    """On such a runner, a missing attribute of 0.35's has been renamed, and must stop start-up."""
    return any(map(probes.GROUP_MANAGER_CONFIG.exists_on, runner.kv_cache_config.kv_cache_groups))
