"""A digest of tensors' contents, at the speed of the device's memory and with no kernel to compile.

A tensor's bytes are laid out as a matrix of 64-bit words, and the sums of its rows and of its
columns are kept. A change escapes only if it cancels in every row and in every column that it
touches. The sums are scrambled, summed in the same way again, and then hashed on the host.

So it tells apart any two versions that training or a conversion makes. It is no defence against
someone who crafts weights to collide.
"""

import hashlib
from collections.abc import Iterable

import torch

_WORDS_PER_ROW = 2048
_ROW_BYTES = 8 * _WORDS_PER_ROW
_MOST_PENDING_BYTES = 8 << 20
"""A serving engine has little device memory to spare."""
_ODD_FACTOR, _SHIFT = 0x2545_F491_4F6C_DD1D, 29


def digest_of(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """It covers each tensor's name, dtype, shape and bytes, and does not depend on its device."""
    digest, pending, pending_bytes = hashlib.sha256(), list[torch.Tensor](), 0
    folded: list[torch.Tensor] = []
    for name, tensor in tensors:
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        for part in _sums(_as_bytes(tensor)):
            pending.append(part)
            pending_bytes += len(part)
        if pending_bytes > _MOST_PENDING_BYTES:
            folded += _fold(pending)
            pending, pending_bytes = [], 0
    # Only now does the host wait for the device.
    for part in folded + _fold(pending):
        digest.update(part.cpu().numpy().tobytes())
    return digest.hexdigest()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the bytes in the order of memory, which needs no copy of a transposed weight."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    flat = tensor.contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return flat.clone() if flat.storage_offset() % 8 else flat


def _sums(data: torch.Tensor) -> list[torch.Tensor]:
    """Return the bytes of the rows' sums, of the columns' sums, and of the last, partial row."""
    if not (whole := len(data) // _ROW_BYTES * _ROW_BYTES):
        return [data]
    words = data[:whole].view(torch.int64).view(-1, _WORDS_PER_ROW)
    return [words.sum(1).view(torch.uint8), words.sum(0).view(torch.uint8), data[whole:]]


def _fold(parts: list[torch.Tensor]) -> list[torch.Tensor]:
    if not parts:
        return []
    # A model can keep a few of its tensors on the host.
    device = next((part.device for part in parts if not part.is_cpu), parts[0].device)
    padding = torch.zeros(-sum(map(len, parts)) % _ROW_BYTES, dtype=torch.uint8, device=device)
    data = torch.cat([*(part.to(device) for part in parts), padding])
    # Without this, a change that keeps the sum of two sums would escape.
    words = data.view(torch.int64).mul_(_ODD_FACTOR)
    words.bitwise_xor_(words >> _SHIFT).mul_(_ODD_FACTOR)
    return _sums(data)[:2]
