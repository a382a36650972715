"""Reads the weights of an ONNX model, for examining only. Quantised weights are given back their scale."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from srdw_fast.checkpoints.formats import Groups, WeightFile
from srdw_fast.errors import InputError, first_line
from srdw_fast.extras import require
from srdw_fast.files import read_limited
from srdw_fast.ops.entry import Entry

MAX_BYTES = 1 << 31  # protobuf's own limit; larger models keep their weights in external files
_MAX_EXPANSION = 2  # external data may be named only about once
# For each operator, the inputs that hold quantised weights. Their scale and zero point follow them.
_QUANTISED_INPUTS = {"DequantizeLinear": (0,), "QLinearConv": (3,), "QLinearMatMul": (0, 3), "QGemm": (3,)}


def read_tensors(path: Path) -> list[Entry]:
    onnx = require("onnx", f"reading {path}")
    data = read_limited(path, MAX_BYTES, "an ONNX model")
    try:
        graphs = list(_graphs(onnx.load_model_from_string(data).graph))
        nodes = [node for graph in graphs for node in graph.node]
        stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        constants = (node for node in nodes if node.op_type == "Constant")
        stored |= {node.output[0]: item.t for node in constants for item in node.attribute if item.name == "value"}
        arrays, room = {}, _MAX_EXPANSION * sum(file.stat().st_size for file in path.parent.iterdir() if file.is_file())
        for name, tensor in stored.items():
            if tensor.data_type != onnx.TensorProto.STRING:
                arrays[name] = onnx.numpy_helper.to_array(tensor, str(path.parent))  # it refuses other folders
                room -= arrays[name].nbytes if tensor.external_data else 0
            if room < 0:
                raise ValueError("its tensors repeat their external data")
        _dequantise(arrays, nodes)
    except MemoryError:
        raise
    except Exception as error:  # protobuf, onnx and numpy each raise their own
        raise InputError(f"{path} is not a readable ONNX model: {first_line(error)}") from None
    return [
        Entry.of_array(
            name, array.dtype.name, array.shape, array.itemsize, np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        )
        for name, array in arrays.items()
    ]


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for item in (item for node in graph.node for item in node.attribute):
        for inner in (item.g, *item.graphs) if item.HasField("g") else item.graphs:
            yield from _graphs(inner)


def _dequantise(arrays: dict[str, np.ndarray], nodes: list[Any]) -> None:
    # ONNX Runtime's dynamic quantisation applies the scale far from the weights, and links the two only by name.
    stems = (name.removesuffix("_quantized") for name in arrays if name.endswith("_quantized"))
    recipes: dict[str, tuple[str, str, int | None, int]]
    recipes = {f"{stem}_quantized": (f"{stem}_scale", f"{stem}_zero_point", None, 0) for stem in stems}
    for node in nodes:
        settings = {item.name: item.i for item in node.attribute}
        axis = settings.get("axis", 1) if node.op_type == "DequantizeLinear" else None
        for at in _QUANTISED_INPUTS.get(node.op_type, ()):
            name, scale, zero = [*node.input[at:], "", "", ""][:3]
            recipes[name] = (scale, zero, axis, settings.get("block_size", 0))
    for name, (scale, zero, axis, block) in recipes.items():
        if name in arrays and scale in arrays:
            weights = arrays[name].astype(np.float32)
            if zero in arrays:
                weights -= _spread(arrays[zero], weights.shape, axis, block)
            arrays[name] = weights * _spread(arrays[scale], weights.shape, axis, block)


def _spread(values: np.ndarray, shape: tuple[int, ...], axis: int | None, block: int) -> np.ndarray:
    """A scale or zero point, for the whole tensor, each output channel or each block, made to broadcast."""
    values = values.astype(np.float32)
    if values.size == 1:
        return values.reshape(())
    if axis is None:
        axis = 1 if len(shape) == 2 and shape[1] == values.size else 0
    if block:
        return values.take(np.arange(shape[axis]) // block, axis)
    return values.reshape([-1 if at == axis % len(shape) else 1 for at in range(len(shape))])


class OnnxFile(WeightFile):
    exported = True

    def __init__(self, path: Path, writable: bool = False) -> None:
        super().__init__(path, writable)
        self.groups = {"": {entry.name: entry for entry in read_tensors(path)}}

    @property
    def fault(self) -> str:
        return f"{self.path} is ONNX, which is only read: mark or restore the weights, then export them"

    def rewrite(self, groups: Groups, path: Path) -> None:
        raise InputError(f"{self.path} cannot be written with other tensors")
