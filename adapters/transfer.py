"""Block ids on their way from the host to the device."""

import numpy as np
import numpy.typing as npt
import torch

from kvscrub.adapters.block_ids import PackedIds


def ids_to_device(ids: "PackedIds | npt.NDArray[np.int32]", device: torch.device) -> torch.Tensor:
    """Queue a copy of the ids on the device's current stream, and return it as int32.

    Each call takes its own pinned buffer from torch's host allocator, which hands a buffer out
    again only once the copy from it has run. So the host neither waits nor overwrites ids that
    the device has yet to read.
    """
    host_ids = torch.frombuffer(ids, dtype=torch.int32)
    if device.type == "cpu":
        return host_ids
    return host_ids.pin_memory().to(device, non_blocking=True)
