"""Copies whole tensors between entries, whether torch or a mapped file holds their memory."""

import warnings
from typing import TYPE_CHECKING

import numpy as np

from srdw_fast.ops.entry import Entry

if TYPE_CHECKING:
    import torch


def to_tensor(entry: Entry, device: str) -> "torch.Tensor":
    """A copy that torch owns."""
    import torch

    return _bytes(entry).to(device, copy=True).view(getattr(torch, entry.dtype)).view(entry.shape)


def fill(target: Entry, source: Entry) -> None:
    """Both have the same dtype and shape."""
    if isinstance(target.memory, np.ndarray) and isinstance(source.memory, np.ndarray):
        target.memory[...] = source.memory
        return
    import torch

    with torch.inference_mode():
        _bytes(target).copy_(_bytes(source))


def _bytes(entry: Entry) -> "torch.Tensor":
    import torch

    if not entry.count:
        return torch.empty(0, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a read-only mapping, which is only read
        tensor = torch.from_numpy(entry.memory) if isinstance(entry.memory, np.ndarray) else entry.memory
    return tensor.reshape(-1).view(torch.uint8)


def to_matrix(entry: Entry) -> np.ndarray:
    """A floating-point tensor's rows and columns as float32 on the host. It may be the tensor's own memory."""
    if not isinstance(entry.memory, np.ndarray):
        return entry.memory.float().cpu().numpy().reshape(entry.matrix)
    if entry.dtype == "bfloat16":
        return (entry.memory.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(entry.matrix)
    with np.errstate(over="ignore"):
        return entry.memory.view(entry.dtype).astype(np.float32, copy=False).reshape(entry.matrix)
