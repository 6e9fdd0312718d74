"""Ascend's record for the selection. The SoC decides, never what happens to be installed."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.errors import UnsupportedDeviceError
from kvscrub.adapters.non_finite import find_non_finite
from kvscrub.adapters.vendor import Backend, Choice, Vendor
from kvscrub.adapters.views import ResolvedView
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.ascend.soc import A2_OR_LATER, Soc, detect_soc, reason_nans_never_arise


def _choose(device: torch.device) -> Choice:
    soc = detect_soc() or Soc.OTHER
    if soc is Soc.ASCEND_310P:
        return Choice("ascend-310p", "an Ascend 310P has no Triton, and takes direct writes")
    if soc in A2_OR_LATER:
        return Choice("ascend", f"this is an Ascend {soc.value}")
    raise UnsupportedDeviceError(f"kvscrub has no back end for an Ascend {soc.value}")


def _unavailable_reason(served: Collection[Soc], wanted: str, device: torch.device) -> str | None:
    soc = detect_soc() if device.type == "npu" else None
    if soc in served:
        return None
    return f"it needs {wanted}" + (f", and this is an Ascend {soc.value}" if soc else "")


def _load_direct() -> type[KVBlockZeroer]:
    from kvscrub.ascend.direct import DirectZeroer

    return DirectZeroer


def _load_310p() -> type[KVBlockZeroer]:
    from kvscrub.ascend.by_address import AddressZeroer

    return AddressZeroer


def _find_non_finite(view: ResolvedView, block_ids: IdArray) -> IdArray:
    """Search on the host, because a 310P's operators take few dtypes."""
    from kvscrub.ascend.direct import warn_once
    from kvscrub.ascend.tiled import is_tiled

    if reason := reason_nans_never_arise():
        warn_once("kvscrub's search for NaN and infinity cannot find an overflow: %s.", reason)
    if len(block_ids) and is_tiled(view.tensor):
        # In one piece, since reading any slice converts the whole tensor.
        view = replace(view, tensor=view.tensor.cpu())
    return find_non_finite(view, block_ids, on_host=True)


def _turn_jit_compile_off() -> None:
    """With it on, as it is by default on a 310P, torch_npu uses its older set of operators."""
    import torch_npu

    if not torch_npu.npu.is_jit_compile_false():
        torch_npu.npu.set_compile_mode(jit_compile=False)


_backend: Callable[..., Backend] = partial(
    Backend,
    find_non_finite=_find_non_finite,
    reason_nans_never_arise=reason_nans_never_arise,
    configure_as_in_server=_turn_jit_compile_off,
)


VENDOR = Vendor(
    device_type="npu",
    backends=(
        _backend(
            "ascend-310p",
            partial(_unavailable_reason, [Soc.ASCEND_310P], "a 310P"),
            _load_310p,
            own_tests="kvscrub.ascend.conformance",
        ),
        _backend(
            "ascend", partial(_unavailable_reason, A2_OR_LATER, "an A2 or later"), _load_direct
        ),
        # The generic torch back end needs index_fill_, which a 310P lacks, and cannot write tiles.
        _backend("torch", lambda device: None, _load_direct),
    ),
    choose=_choose,
    integration="kvscrub.ascend.integration.vendor:INTEGRATION",
)
