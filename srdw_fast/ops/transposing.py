"""A matrix's columns as float32 rows, which NumPy makes several times more slowly."""

import sys

import numpy as np

from srdw_fast import _native
from srdw_fast.ops.tensors import pages
from srdw_fast.ops.tensors.entry import HOST, Entry
from srdw_fast.ops.tensors.transfers import to_matrix


def transposed(entry: Entry, rows: slice, columns: np.ndarray) -> np.ndarray:
    """`to_matrix(entry, rows, columns).T`, contiguous. The kernel serves consecutive columns in the host's memory."""
    (height, width), first = entry.matrix, int(columns[0])
    top, bottom, step = rows.indices(height)
    consecutive = step == 1 and 0 <= first <= width - len(columns) and (np.diff(columns) == 1).all()
    if entry.view or entry.device != HOST or not consecutive:
        return np.ascontiguousarray(to_matrix(entry, rows, columns).T)
    values, torch = np.empty((len(columns), bottom - top), np.float32), sys.modules.get("torch")
    start, pitch = entry.address + (top * width + first) * entry.itemsize, width * entry.itemsize
    threads = torch.get_num_threads() if torch else 0
    _native.transpose(threads, start, entry.format.code, bottom - top, len(columns), pitch, values.ctypes.data)
    pages.was_read(entry.memory)
    return values
