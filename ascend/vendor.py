"""Ascend's record for the selection."""

import torch

from kvscrub.adapters.errors import UnsupportedDeviceError
from kvscrub.adapters.vendor import Choice, Vendor
from kvscrub.ascend.soc import Soc, detect_soc


def _choose(device: torch.device) -> Choice:
    # The torch back end is no safe default here. A 310P stores attention in a tiled format that
    # strides do not describe, and other chips keep static scales inside their pages.
    soc = detect_soc() or Soc.OTHER
    raise UnsupportedDeviceError(f"kvscrub has no back end for an Ascend {soc.value}")


VENDOR = Vendor(backends=(), choose=_choose)
