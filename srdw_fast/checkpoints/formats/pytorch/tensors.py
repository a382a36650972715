"""Knows the calls by which torch and numpy rebuild their tensors, and what the values in them are."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS
from srdw_fast.checkpoints.formats.pytorch.nodes import Call, Global, Storage, Tensor

MAX_DIMENSIONS = 64
_SAMPLE = 4096
_TYPED = "torch._tensor._rebuild_from_type_v2"
# Tensors whose bytes are not simply their values.
_OPAQUE = {
    "torch._utils._rebuild_sparse_tensor": "sparse",
    "torch._utils._rebuild_sparse_csr_tensor": "sparse",
    "torch._utils._rebuild_nested_tensor": "nested",
    "torch._utils._rebuild_meta_tensor_no_storage": "on the meta device",
    "torch._utils._rebuild_qtensor": "quantised",
    "torch._utils._rebuild_wrapper_subclass": "of a subclass",
    _TYPED: "of a subclass",
}


def rebuilt(name: str, arguments: tuple[Any, ...]) -> Tensor | None:
    """The tensor that a call would return, if it is a plain one."""
    match name.removeprefix("torch._utils._rebuild_"), arguments:
        case "tensor", (Storage() as storage, offset, shape, strides):
            return _view(storage, storage.dtype, offset, shape, strides, False)
        case "tensor_v2", (Storage() as storage, offset, shape, strides, grad, hooks, *flags) if _no_hooks(hooks):
            return _view(storage, storage.dtype, offset, shape, strides, grad, *flags)
        case "tensor_v3", (Storage() as storage, offset, shape, strides, grad, hooks, Global("torch", dtype), *flags):
            return _view(storage, dtype, offset, shape, strides, grad, *flags) if _no_hooks(hooks) else None
        case "parameter", (Tensor() as tensor, grad, hooks) if _no_hooks(hooks):
            return replace(tensor, is_parameter=True, requires_grad=bool(grad))
        case "parameter_with_state", (Tensor() as tensor, grad, hooks, state) if _no_hooks(hooks):
            return replace(tensor, is_parameter=True, requires_grad=bool(grad), state=_checked(state))
        case "device_tensor_from_cpu_tensor", (Tensor() as tensor, Global("torch", dtype), _, _):
            return tensor if dtype == tensor.dtype else None
        case _, (Global(name=inner), Global(name="torch.Tensor"), tuple(own), state) if name == _TYPED != inner:
            plain = rebuilt(inner, own)
            return plain and replace(plain, state=_checked(state))
    return None


def _no_hooks(hooks: Any) -> bool:
    empty = isinstance(hooks, Call) and hooks.name == "collections.OrderedDict" and not hooks.items
    return empty or not hooks


def _checked(state: Any) -> Any:
    for attributes in state if isinstance(state, tuple) and len(state) == 2 else (state,):
        if attributes and (not isinstance(attributes, dict) or "data" in attributes or "__class__" in attributes):
            raise ValueError("it replaces a tensor's data while loading")
    return state or None


def _view(storage: Storage, dtype: str, offset: Any, shape: Any, strides: Any, grad: Any, flags: Any = None) -> Tensor:
    if not len(shape) == len(strides) <= MAX_DIMENSIONS:
        raise ValueError(f"a tensor's shape and strides differ in length, or have over {MAX_DIMENSIONS} dimensions")
    if not all(map(_is_in_range, (offset, *shape, *strides))):
        raise ValueError("a tensor's offset, shape or strides are out of range")
    possible = ("conj", "neg") if "complex" in dtype else ("neg",) if "float" in dtype else ()
    signs = tuple(flag for flag in possible if flags and flags.get(flag))
    if len(signs) < len(flags or ()):
        raise ValueError("a tensor has flags that torch.save does not write")
    tensor = Tensor(storage, dtype, 0, tuple(shape), tuple(strides), bool(grad), signs)
    tensor.start = offset * tensor.itemsize
    if tensor.count and tensor.stop > storage.nbytes:
        raise ValueError("a tensor reaches past the end of its storage")
    if storage.within:
        tensor.storage, tensor.start = storage.within[0], tensor.start + storage.within[1]
    return tensor


def _is_in_range(number: Any) -> bool:
    return type(number) is int and 0 <= number < 1 << 48


def opaque_kind(node: Any) -> str | None:
    return _OPAQUE.get(node.name) if isinstance(node, Call) else None


def numpy_array(node: Any) -> Tensor | None:
    """A numpy array of plain numbers, as a tensor."""
    match node:
        case Call(name="numpy.core.multiarray._reconstruct", states=[(_, shape, kind, fortran, bytes(data))]):
            pass
        case Call(name="numpy.core.numeric._frombuffer", arguments=(bytes(data), kind, shape, order)):
            fortran = order == "F"
        case _:
            return None
    match kind:
        case Call(name="numpy.dtype", arguments=(str(code), *_), states=[(_, "<" | "|", *_)]):
            if not re.fullmatch("[iu][1248]|f[248]", code) or len(shape) > MAX_DIMENSIONS:
                return None
        case _:
            return None
    if node.items or node.appended or not all(map(_is_in_range, shape)):
        return None
    strides = [math.prod(shape[:at] if fortran else shape[at + 1 :]) for at in range(len(shape))]
    return _view(Storage.holding(np.frombuffer(data, np.uint8)), np.dtype(code).name, 0, shape, strides, False)


def as_floats(patterns: np.ndarray, dtype: str) -> np.ndarray:
    """The values of bit patterns. Of a float8 it gives only the sign."""
    if dtype == "bfloat16":
        patterns, dtype = patterns.astype(np.uint32) << 16, "float32"
    if patterns.itemsize == 1:
        return np.where((patterns > 0x80) & ("e8m0" not in dtype), -1.0, 1.0)
    with np.errstate(all="ignore"):
        return patterns.view(dtype).astype(np.float32)


def sample(tensor: Tensor, view: np.ndarray | None = None) -> np.ndarray:
    """Evenly spaced values of a large floating-point tensor."""
    view = tensor.view() if view is None else view
    values = as_floats(view[np.unravel_index(np.arange(_SAMPLE) * (view.size // _SAMPLE), view.shape)], tensor.dtype)
    return -values if tensor.flags else values


def is_small_weight(tensor: Tensor) -> bool:
    return "float" in tensor.dtype and len(tensor.shape) > 0


def is_weight(tensor: Tensor) -> bool:
    if not is_small_weight(tensor) or tensor.count < SMALLEST_WEIGHTS // 2:
        return False
    if tensor.identity not in (known := tensor.storage.signed):
        known[tensor.identity] = bool((sample(tensor) < 0).any())
    return known[tensor.identity]
