"""What a worker's weights and adapters are now, and the calls that write to them."""

import secrets
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import weights
from kvscrub.plugin.compat.protocols import LoRARequest, Worker
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.weights import OnWrite, WeightsDigest
from kvscrub.plugin.worker.digest import digest_of

_DEVICES_READ_IN_FULL = ("cpu", "cuda")
"""Others may lack 64-bit sums or keep weights in a format of their own, and a copy is slow."""
_SAMPLED_ROWS = 16
_EXPERTS = "experts."
_MOST_ADAPTERS = 4096


class _Read(NamedTuple):
    """What one read of an adapter gave."""

    path: str
    stamp: weights.FileStamp
    digest: str | None


class WeightWatcher:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.on_write: OnWrite | None = None
        self.lora_manager = weights.lora_manager(worker)
        self.are_asleep = False
        self._unused = {name for name, one in weights.model_tensors(worker) if not _has_memory(one)}
        """The tensors that the model runs without. Any other loses its memory only in an update."""
        self._name_of_unread = ""
        self._loaded: dict[int, _Read] = {}
        """By adapter id, what vLLM last loaded."""
        self._on_disk: dict[int, _Read] = {}
        """By adapter id, what vLLM would load."""

    def assume_checkpoint(self) -> None:
        """Call this at start-up, so that the next digest names unread weights by their files."""
        self._name_of_unread = weights.identity_of_checkpoint(self._worker.vllm_config)

    @cached_property
    def _sample_of_checkpoint(self) -> str:
        """Peers that compare only the readable digest must still tell checkpoints apart."""
        return weights.sample_of_checkpoint(self._worker.vllm_config)

    def digest(self) -> WeightsDigest | None:
        """Return None while the weights are asleep, or partly updated."""
        unread, self._name_of_unread = self._name_of_unread, secrets.token_hex(16)
        if self.are_asleep or weights.is_update_open(self._worker):
            return None
        config, readable = self._worker.vllm_config, []
        if weights.has_no_readable_weight(config):
            return WeightsDigest(self._sample_of_checkpoint, unread)
        is_all = not weights.has_weights_outside_parameters(config)
        for name, tensor in weights.model_tensors(self._worker):
            # A kernel that repacks a weight into memory of its own leaves an empty one behind.
            if not _is_plain(tensor) or (name.endswith(".weight") and not tensor.numel()):
                is_all = False
            elif not _has_memory(tensor):
                if name not in self._unused:
                    return None
            elif tensor.device.type in _DEVICES_READ_IN_FULL:
                readable.append((name, tensor))
            else:
                readable.append((name, _sample_of(tensor)))
                is_all = False
        if weights.has_experts_in_other_engines(config):
            # Data-parallel engines each have other experts, and must still agree at start-up.
            readable, is_all = [one for one in readable if _EXPERTS not in one[0]], False
        return WeightsDigest(digest_of(readable), "" if is_all else unread)

    def adapter_digest(self, adapter: LoRARequest) -> str | None:
        """Return that of the weights which a request for this adapter will run with.

        vLLM reads an adapter's files again whenever it has evicted the adapter. So if the files
        differ from what is loaded, there is no telling, and this returns None.
        """
        adapter_id, stamp = adapter.lora_int_id, weights.stamp_of(adapter)
        is_loaded = adapter_id in require(self.lora_manager, "list_adapters")()
        loaded = self._loaded.get(adapter_id) if is_loaded else None
        if loaded and loaded[:2] == (adapter.lora_path, stamp):
            return loaded.digest
        on_disk = self._on_disk.get(adapter_id)
        if not (stamp and on_disk and on_disk[:2] == (adapter.lora_path, stamp)):
            on_disk = _Read(adapter.lora_path, stamp, self._digest_files(adapter))
            self._remember(self._on_disk, adapter_id, on_disk)
        if not is_loaded:
            return on_disk.digest
        return loaded.digest if loaded and on_disk.digest in (loaded.digest, None) else None

    def _digest_files(self, adapter: LoRARequest) -> str | None:
        manager = self.lora_manager
        try:
            # The class's method, because this read loads nothing into the model.
            read = require(type(manager), "_load_adapter")(manager, adapter)
        except Exception as error:
            # vLLM reports the error itself if it needs these files.
            logger.debug("kvscrub cannot read adapter %d: %r", adapter.lora_int_id, error)
            return None
        return digest_of(weights.adapter_tensors(read))

    def _remember(self, reads: dict[int, _Read], adapter_id: int, read: _Read) -> None:
        if len(reads) >= _MOST_ADAPTERS:
            for unloaded in reads.keys() - require(self.lora_manager, "list_adapters")():
                del reads[unloaded]
        reads[adapter_id] = read

    # The wrappers.

    def write(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        """A call that raises may have written some of the weights."""
        try:
            return original(*args, **kwargs)
        finally:
            self._tell_engine(None)

    def load_adapter(
        self, original: Callable[[LoRARequest], object], lora_request: LoRARequest
    ) -> object:
        adapter_id, path = lora_request.lora_int_id, lora_request.lora_path
        # Before the read, so that a write during it leaves the stamp out of date.
        stamp = weights.stamp_of(lora_request)
        adapter = original(lora_request)
        on_disk = self._on_disk.get(adapter_id)
        is_from_files = bool(stamp) and weights.is_read_from_files(lora_request)
        if is_from_files and on_disk and on_disk.digest and on_disk[:2] == (path, stamp):
            read = on_disk
        else:
            read = _Read(path, stamp, digest_of(weights.adapter_tensors(adapter)))
        if is_from_files:
            self._remember(self._on_disk, adapter_id, read)
        if read != self._loaded.get(adapter_id):
            self._remember(self._loaded, adapter_id, read)
            self._tell_engine(adapter_id)
        return adapter

    def note_sleep(self, are_asleep: bool) -> None:
        self.are_asleep = are_asleep
        self._tell_engine(None)

    def _tell_engine(self, adapter_id: int | None) -> None:
        if self.on_write:
            self.on_write(adapter_id)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided


def _has_memory(tensor: torch.Tensor) -> bool:
    if not _is_plain(tensor):
        return True
    return not tensor.is_meta and (not tensor.numel() or tensor.untyped_storage().nbytes() > 0)


def _sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Copy the first rows to the host. A stack of experts gives those of its first."""
    while tensor.dim() > 2 and len(tensor):
        tensor = tensor[0]
    return (tensor[:_SAMPLED_ROWS] if tensor.dim() == 2 else tensor).cpu()
