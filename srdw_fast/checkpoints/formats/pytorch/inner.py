"""Finds the codes, the scale and the zero point inside a pickled quantised tensor: torch's own, or torchao's."""

from dataclasses import replace
from typing import Any

import numpy as np

from srdw_fast.checkpoints.formats.pytorch.nodes import Call, Global, Storage, Tensor
from srdw_fast.checkpoints.formats.pytorch.tensors import rebuilt
from srdw_fast.ops.tensors.entry import Entry

_CODES = {"qint8": "int8", "quint8": "uint8"}
_PARTS = ("qdata", "int_data", "float8_data", "scale", "zero_point")


def packing_of(node: Call, storages: int) -> dict[str, Any] | None:
    """What `quantised/torchao.py` needs. The tensor's raw entries are its storages, and the first gets this."""
    shape, inner = _own(node) if node.name == "torch._utils._rebuild_qtensor" else _wrapped(node)
    if not inner or any(tensor.nbytes > len(tensor.storage.data) for tensor in inner.values()):
        return None
    entries = {name: Entry.of_array(name, t.dtype, t.shape, t.itemsize, t.read()) for name, t in inner.items()}
    return {"inner": entries, "shape": shape, "others": [f".{number}" for number in range(1, storages)]}


def _own(node: Call) -> tuple[object, dict[str, Tensor]]:
    match node.arguments:
        case (Storage() as storage, offset, shape, strides, (_, scale, zero, *axis), *_) if storage.dtype in _CODES:
            codes = rebuilt("torch._utils._rebuild_tensor", (storage, offset, shape, strides))
        case _:
            return (), {}
    match codes, scale, zero, axis:
        case Tensor(), float(), int(), []:
            numbers = [Tensor.holding(np.array([float(n)]).view(np.uint8), "float64", ()) for n in (scale, zero)]
        case Tensor(), Tensor(shape=(_,)), Tensor(shape=(_,)), [0]:
            numbers = [scale, zero]
        case Tensor(shape=(_, _)), Tensor(shape=(_,)), Tensor(shape=(_,)), [1]:
            numbers = [replace(own, shape=(1, *own.shape), strides=(0, *own.strides)) for own in (scale, zero)]
        case _:
            return (), {}
    assert codes
    return codes.shape, {
        "qdata": replace(codes, dtype=_CODES[storage.dtype]),
        "scale": numbers[0],
        "zero_point": numbers[1],
    }


def _wrapped(node: Any, depth: int = 0) -> tuple[object, dict[str, Tensor]]:
    match node:
        case Call(arguments=(_, Global(module=module), (_, _, shape, *_), dict(state))) if module.startswith(
            "torchao."
        ):
            inner = {name: state[name] for name in _PARTS if isinstance(state.get(name), Tensor)}
        case _:
            return (), {}
    if not depth:  # the older tensors keep theirs one level down
        inner |= _wrapped(state.get("tensor_impl"), 1)[1]
    return shape.arguments[0] if isinstance(shape, Call) and shape.arguments else shape, inner
