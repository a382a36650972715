"""Inert stand-ins for what a pickle would import and make. With plain values and containers, they form its graph."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

MAX_DEPTH = 200

STORAGE_DTYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"},
    **{"ComplexDouble": "complex128", "ComplexFloat": "complex64"},
    **{name: name.lower() for name in ("QInt8", "QInt32", "QUInt8", "QUInt4x2", "QUInt2x4")},
}
_SYNONYMS = {"__builtin__": "builtins", "copy_reg": "copyreg", "torch.tensor": "torch._tensor"}


def itemsize(dtype: str) -> int:
    """Torch names each dtype by its bits."""
    if not (
        found := re.fullmatch(r"bool|(?:b?float|q?u?int|b?complex|bits)(1|2|3|4|5|6|7|8|16|32|64|128)(\D\w*)?", dtype)
    ):
        raise ValueError(f"it has a tensor of the unknown dtype {dtype[:40]!r}")
    return max(int(found[1] or 8) // 8, 1)


@dataclass(eq=False, repr=False)
class Global:
    """A class or function that was not imported."""

    module: str
    attribute: str

    @cached_property
    def name(self) -> str:
        """The same whichever Python or numpy wrote it."""
        return f"{_SYNONYMS.get(self.module, self.module).replace('numpy._core', 'numpy.core')}.{self.attribute}"


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """A call that was not made, with all that the pickle then did to its result."""

    function: Any
    arguments: tuple[Any, ...]
    new: bool = False  # it calls the class's __new__
    appended: list[Any] = field(default_factory=list)
    items: dict[Any, Any] = field(default_factory=dict)
    states: list[Any] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.function.name if isinstance(self.function, Global) else ""

    @property
    def attributes(self) -> dict[Any, Any]:
        return self.states[0] if len(self.states) == 1 and isinstance(self.states[0], dict) else {}


@dataclass(eq=False, repr=False)
class Storage:
    kind: Global
    nbytes: int
    data: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))  # the container fills it in
    within: tuple["Storage", int] | None = None  # the oldest files have storages that start inside another
    signed: dict[object, bool] = field(default_factory=dict)  # which of its views were found to have negative values

    @property
    def dtype(self) -> str:
        return STORAGE_DTYPES[self.kind.attribute.removesuffix("Storage")]

    @classmethod
    def holding(cls, data: np.ndarray, dtype: str = "uint8") -> "Storage":
        kind = next((name for name, own in STORAGE_DTYPES.items() if own == dtype), "Untyped")
        return cls(Global("torch.storage" if kind == "Untyped" else "torch", f"{kind}Storage"), len(data), data)


@dataclass(eq=False, repr=False)
class Tensor:
    """A dense view of a storage."""

    storage: Storage
    dtype: str
    start: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    requires_grad: bool = False
    flags: tuple[str, ...] = ()  # "neg" and "conj": torch flips those signs as it reads
    is_parameter: bool = False
    state: Any = None  # its Python attributes

    @classmethod
    def holding(cls, data: np.ndarray, dtype: str, shape: tuple[int, ...]) -> "Tensor":
        strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
        return cls(Storage.holding(data, dtype), dtype, 0, shape, strides)

    @cached_property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize

    @property
    def stop(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + (last + 1) * self.itemsize if self.count else self.start

    @property
    def identity(self) -> object:
        """Equal for tied tensors."""
        return (self.storage, self.start, self.dtype, self.shape, self.strides, self.flags) if self.count else self

    def view(self, data: np.ndarray | None = None) -> np.ndarray:
        """Its bit patterns where they lie in the storage, or in other bytes of that length. It has one axis or more."""
        kind = f"u{self.itemsize}" if self.itemsize <= 8 else f"V{self.itemsize}"
        if not self.count:
            return np.empty(0, kind)
        axes = [(n, step * self.itemsize) for n, step in zip(self.shape, self.strides, strict=True) if n > 1]
        shape, strides = zip(*axes or [(1, self.itemsize)], strict=True)
        return np.ndarray(shape, kind, self.storage.data if data is None else data, self.start, strides)

    def read(self) -> np.ndarray:
        """Its bytes in logical order: the storage's own, if they lie so and are aligned, and otherwise a copy."""
        view = self.view()
        if self.flags or not (view.flags.c_contiguous and view.flags.aligned):
            view = view.copy()
        return self.flip(view.reshape(-1).view(np.uint8))

    def flip(self, data: np.ndarray) -> np.ndarray:
        """Applies the flags to a copy of its bytes, or undoes them."""
        for flag in self.flags:
            step = self.itemsize // 2 if flag == "neg" and "complex" in self.dtype else self.itemsize
            data[step - 1 :: step] ^= 0x80
        return data


def total_bytes(tensors: Iterable[Tensor]) -> int:
    """Ties count once."""
    return sum({tensor.identity: tensor.nbytes for tensor in tensors}.values())


def children(node: Any) -> Iterable[Any]:
    """All that a node refers to."""
    if isinstance(node, dict):
        return (*node, *node.values())
    if isinstance(node, Call):
        return node.function, node.arguments, node.appended, node.items, node.states
    if isinstance(node, Tensor):
        return (node.state,)
    return node if isinstance(node, list | tuple) else ()
