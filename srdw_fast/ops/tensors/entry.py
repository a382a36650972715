"""One tensor as the kernels see it: a name, a dtype, a shape and an address."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from srdw_fast.ops.tensors.formats import FORMATS, Format

HOST = -1
MOST_COLUMNS = 1 << 24  # of a matrix whose rows can be summed in 32 bits
_LEAST_SIDE = 256  # of the matrices in a stack


def stacked(shape: tuple[int, ...]) -> int:
    """How many matrices a tensor is a stack of, as a layer's experts are; 1 for any other tensor."""
    return shape[0] if len(shape) == 3 and shape[0] and min(shape[1:]) >= _LEAST_SIDE else 1


@lru_cache(maxsize=4096)
def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns: the first dimension that is not 1, by all the rest.

    A stack of matrices that are too large to be one row each has their own rows.
    """
    return (shape[0] * shape[1], shape[2]) if is_unstacked(shape) else plain_shape(shape)


def is_unstacked(shape: tuple[int, ...]) -> bool:
    return stacked(shape) > 1 and shape[1] * shape[2] > MOST_COLUMNS


def plain_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """As release 0.2.0 saw every tensor."""
    for rows in shape:
        if rows > 1:
            return rows, math.prod(shape) // rows
    return 1, math.prod(shape)


@dataclass(slots=True, eq=False)
class Entry:
    names: list[str]  # more than one for tied weights
    dtype: str  # torch's name, such as "float32"
    shape: tuple[int, ...]
    count: int
    itemsize: int
    device: int  # HOST or a CUDA ordinal
    address: int
    memory: Any  # the contiguous tensor or array that lies at the address
    is_buffer: bool = False  # known only for a module's tensors
    turn: tuple[int, int] = (0, 0)  # if set, the memory is a stack of transposed matrices of this logical shape
    pitch: int = 0  # if set, each index of the first dimension has its own run of memory, so many bytes after the last
    packing: Mapping[str, Any] | None = None  # what its container says of how it is quantised or arranged
    view: Any = None  # if set, it has no memory, and this `View` dequantises its rows on demand

    @classmethod
    def of_array(cls, name: str, dtype: str, shape: tuple[int, ...], itemsize: int, array: np.ndarray) -> "Entry":
        """An entry over host memory that torch does not own, such as a piece of a mapped file."""
        return cls([name], dtype, shape, math.prod(shape), itemsize, HOST, array.ctypes.data, array)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize

    @property
    def is_float(self) -> bool:
        """Whether the dtype is one of the four that can carry marks."""
        return self.dtype in FORMATS

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def matrix(self) -> tuple[int, int]:
        return matrix_shape(self.shape)

    def runs(self) -> list["Entry"]:
        """An entry for each unbroken run of its memory."""
        if not self.pitch:
            return [self]
        count, starts = self.count // self.shape[0], range(0, self.shape[0] * self.pitch, self.pitch)
        described = self.names, self.dtype, (count,), count, self.itemsize, self.device
        return [Entry(*described, self.address + start, self.memory) for start in starts]

    def head(self, count: int) -> "Entry":
        """Its first so many elements, where they lie."""
        count, flat = min(count, self.count), self.memory.reshape(-1)
        return replace(self, shape=(count,), count=count, memory=flat[: count * self.itemsize // flat.itemsize])

    def copy(self) -> "Entry":
        if isinstance(self.memory, np.ndarray):
            array = self.memory.copy()
            return replace(self, address=array.ctypes.data, memory=array)
        tensor = self.memory.clone()
        return replace(self, address=tensor.data_ptr(), memory=tensor)


class Slab(Entry):
    """Some rows of a matrix."""

    @property
    def matrix(self) -> tuple[int, int]:
        """A single row is no column."""
        return self.shape[0], self.shape[1]
