"""What all of vllm-ascend's model runners have in common."""

from collections.abc import Collection

import torch

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.views import CacheView
from kvscrub.ascend import soc, tiled
from kvscrub.ascend.integration import layers, probes, releases
from kvscrub.ascend.integration.protocols import BlockZeroer
from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import KVCacheSpec, ModelRunner
from kvscrub.integration.runner import GroupSpecs, GroupViews, RunnerAdapter
from kvscrub.integration.view_checks import require_block_fits_page


class AscendRunnerAdapter(RunnerAdapter):
    def __init__(
        self, runner: ModelRunner, specs: list[GroupSpecs], rebound_layers: Collection[str]
    ) -> None:
        super().__init__(runner, specs, rebound_layers)
        require(runner, "compilation_config.static_forward_context")
        self._layers = runner.compilation_config.static_forward_context
        self._zeroer_attribute = releases.zeroer_attribute(runner)

    def limits(self) -> list[str]:
        return list(releases.unsafe_features(self._runner))

    def reason_logits_cannot_be_checked(self) -> str | None:
        if probes.REDUCE_SAMPLE.read(require(self._runner, "ascend_config")):
            return "with enable_reduce_sample, each rank sees only a part of the vocabulary"
        return None

    def reason_nans_never_arise(self) -> str | None:
        return soc.reason_nans_never_arise()

    def cache_views(self) -> list[GroupViews]:
        groups = []
        for specs in self._specs:
            groups.append({name: self._views_of(name, spec)[0] for name, spec in specs.items()})
            for name, views in groups[-1].items():
                require_block_fits_page(name, views, self._num_blocks, specs[name])
        return groups

    def static_views(self) -> list[GroupViews]:
        return [
            {name: self._views_of(name, spec)[1] for name, spec in specs.items()}
            for specs in self._specs
        ]

    def readable(self, rows: torch.Tensor) -> torch.Tensor:
        """Copy to the host, because a 310P's cache is tiled, and its reductions take few dtypes."""
        return rows.cpu()

    def write(self, rows: torch.Tensor, values: torch.Tensor) -> None:
        if tiled.is_tiled(rows):
            # torch_npu keeps a tiled slice's offset and shape only for a source that is on the
            # device, and that was allocated in the slice's own shape.
            values = values.cpu().expand(rows.shape).contiguous().to(rows.device)
        rows.copy_(values)

    @property
    def _num_blocks(self) -> int:
        return self._runner.kv_cache_config.num_blocks

    def _views_of(self, name: str, spec: KVCacheSpec) -> tuple[list[CacheView], list[CacheView]]:
        """Return views of a layer's request data, and views of its static components."""
        cache = releases.layer_cache(self._runner, name, name in self._rebound_layers)
        cache_dtype = self._runner.cache_config.cache_dtype
        data, static = layers.split_components(name, self._layers[name], cache, spec, cache_dtype)
        if not data:
            raise UnsafeLayoutError(f"{name} is bound to no cache that kvscrub can find")
        views = []
        for tensor in (*data, *static):
            rows, spare_rows = divmod(len(tensor), self._num_blocks)
            if spare_rows or tensor.device != self._runner.device:
                raise UnsafeLayoutError(
                    f"{name} has a tensor of {len(tensor)} rows on {tensor.device}, which is not "
                    f"{self._num_blocks} blocks on {self._runner.device}"
                )
            views.append(CacheView(tensor, 0, rows))
        return views[: len(data)], views[len(data) :]

    def _replace_zeroer(self, zeroer: BlockZeroer) -> None:
        require(self._runner, "_init_kv_zero_meta")
        setattr(self._runner, self._zeroer_attribute, zeroer)
        releases.hook_v1_clears(self._runner)
        # vllm-ascend's worker can call `_init_kv_zero_meta` later, to put its own zeroer back.
        self._runner._init_kv_zero_meta = _keep_zeroer

    def _init_stock_zeroer(self) -> None:
        """Call vllm-ascend's `_init_kv_zero_meta`, even after `_replace_zeroer` has disabled it."""
        if self._runner._init_kv_zero_meta is _keep_zeroer:
            require(type(self._runner), "_init_kv_zero_meta")(self._runner)
        else:
            self._runner._init_kv_zero_meta()


def _keep_zeroer() -> None:
    pass
