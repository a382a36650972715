"""Lets go of the pages of mapped files once much has been read, so that examining takes little memory at any size."""

import mmap
import threading
import weakref
from typing import Any

import numpy as np

BUDGET = 320 << 20  # bytes of tensors, whose pages may stay

_sizes: dict[int, int] = {}  # by address: the tensors that were read since the last release
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
_total, _lock = 0, threading.Lock()


def was_read(memory: Any) -> None:
    """Notes that any of this memory may now be resident. Only a read-only mapping counts."""
    global _total
    if not isinstance(memory, np.ndarray) or memory.flags.writeable or (at := memory.ctypes.data) in _sizes:
        return
    owner: Any = memory
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap):
        return
    with _lock:
        _maps.add(owner)
        _sizes[at], _total = memory.nbytes, _total + memory.nbytes
        if _total > BUDGET:
            _total = 0
            _sizes.clear()
            for mapped in list(_maps):
                mapped.madvise(mmap.MADV_DONTNEED)
