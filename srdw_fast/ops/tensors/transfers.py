"""Copies whole tensors between entries, whether torch or a mapped file holds their memory."""

import sys
import warnings
from typing import TYPE_CHECKING

import numpy as np

from srdw_fast.ops.tensors import pages
from srdw_fast.ops.tensors.entry import Entry, Slab

if TYPE_CHECKING:
    import torch

Selection = slice | np.ndarray
ALL = slice(None)


def to_tensor(entry: Entry, device: str) -> "torch.Tensor":
    """A copy that torch owns."""
    import torch

    return _bytes(entry).to(device, copy=True).view(getattr(torch, entry.dtype)).view(entry.shape)


def to_bytes(entry: Entry) -> np.ndarray:
    """Its bytes on the host. They are its own memory, unless that is on a GPU."""
    if isinstance(entry.memory, np.ndarray):
        return entry.memory.reshape(-1).view(np.uint8)
    return _bytes(entry).cpu().numpy()


def blank(like: Entry, shape: tuple[int, int]) -> Entry:
    """New memory of that tensor's dtype, on its device."""
    count = shape[0] * shape[1]
    if isinstance(like.memory, np.ndarray):
        return Slab.of_array(like.name, like.dtype, shape, like.itemsize, np.empty(count * like.itemsize, np.uint8))
    tensor = like.memory.new_empty(shape)
    return Slab([like.name], like.dtype, shape, count, like.itemsize, like.device, tensor.data_ptr(), tensor)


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


def to_matrix(entry: Entry, rows: Selection = ALL, columns: Selection = ALL) -> np.ndarray:
    """Some rows and columns of a floating-point tensor, as float32 on the host. It may be the tensor's own memory."""
    if entry.view:
        return entry.view.values(rows, columns)
    memory = entry.memory
    pages.was_read(memory)
    if not isinstance(memory, np.ndarray):
        if not memory.is_cpu:
            return memory.view(entry.matrix)[rows][:, columns].float().cpu().numpy()
        memory = (memory.view(sys.modules["torch"].int16) if entry.dtype == "bfloat16" else memory).numpy()
    piece = memory.view(np.uint16 if entry.dtype == "bfloat16" else entry.dtype).reshape(entry.matrix)[rows]
    piece = piece[:, columns] if isinstance(columns, slice) else piece.take(columns, 1)
    if entry.dtype == "bfloat16":
        return np.left_shift(piece, 16, dtype=np.uint32).view(np.float32)
    if entry.dtype != "float64":
        return piece.astype(np.float32, copy=False)
    with np.errstate(over="ignore"):
        return piece.astype(np.float32)
