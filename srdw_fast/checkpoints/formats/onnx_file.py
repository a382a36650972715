"""Reads the weights of an ONNX model, for examining only. Quantised weights are given back their scale."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS, Groups, WeightFile
from srdw_fast.errors import InputError, first_line
from srdw_fast.extras import require
from srdw_fast.files import read_limited
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix

MAX_BYTES = 1 << 31  # protobuf's own limit; larger models keep their weights in external files
_MAX_EXPANSION = 2  # external data may be named only about once
# For each operator, the inputs that hold quantised weights. Their scale and zero point follow them.
_QUANTISED_INPUTS = {"DequantizeLinear": (0,), "QLinearConv": (3,), "QLinearMatMul": (0, 3), "QGemm": (3,)}
# The input that holds several weights to a byte. It stays bytes, whatever it is called.
_PACKED_INPUT = {"MatMulNBits": 1, "MatMulBnb4": 1, "MatMulFpQ4": 1, "GatherBlockQuantized": 0}


class OnnxFile(WeightFile):
    exported = True

    def __init__(self, path: Path, writable: bool = False) -> None:
        super().__init__(path, writable)
        self._onnx = require("onnx", f"reading {path}")
        self._external: set[Path] = set()
        self._sizes: dict[tuple[int, int], int] = {}  # by device and inode, since links give a file many names
        self._taken = 0
        data = read_limited(path, MAX_BYTES, "an ONNX model")
        try:
            model = self._onnx.load_model_from_string(data)
            nodes = [node for graph in _all_graphs(model) for node in graph.node]
            arrays: dict[str, np.ndarray] = {}
            for name, tensor in _stored(model):
                if tensor.data_type != self._onnx.TensorProto.STRING:
                    unique = f"{name}@{len(arrays)}" if name in arrays else name  # each subgraph has its own names
                    arrays[unique] = self._onnx.numpy_helper.to_array(self._inlined(tensor))
            _dequantise(arrays, nodes)
        except MemoryError:
            raise
        except Exception as error:  # protobuf, onnx and numpy each raise their own
            raise InputError(f"{path} is not a readable ONNX model: {first_line(error)}") from None
        self.groups = {"": {name: _entry(name, array) for name, array in arrays.items()}}
        for node in (node for node in nodes if node.op_type == "MatMulNBits" and len(node.input) > 2):
            if entry := self.groups[""].get(node.input[1]):
                entry.packing = _packing(node)

    @property
    def fault(self) -> str:
        return f"{self.path} is ONNX, which is only read: mark or restore the weights, then export them"

    @property
    def companions(self) -> list[Path]:
        return sorted(self._external)

    def rewrite(self, groups: Groups, path: Path) -> None:
        """The graph fixes each dtype, so a cast is stored in the old one. All goes into the one file."""
        entries, kinds = self.groups[""], self._onnx.TensorProto
        if sum(entry.nbytes for entry in entries.values()) >= MAX_BYTES:
            raise InputError(f"{self.path} has over {MAX_BYTES:,} bytes of weights: change them before the export")
        model, self._taken = self._onnx.load_model_from_string(self.path.read_bytes()), 0
        floats = (kinds.FLOAT, kinds.FLOAT16, kinds.DOUBLE)
        plain = {item.name: item for item in model.graph.initializer if item.data_type in floats}
        for name, entry in entries.items():
            if entry.count >= SMALLEST_WEIGHTS // 2 and entry.dtype not in ("bool", "int64") and name not in plain:
                raise InputError(f"{self.path} has {name!r} quantised or inside a node: change it before the export")
        for _, tensor in _stored(model):
            if (whole := self._inlined(tensor)) is not tensor:
                tensor.CopyFrom(whole)
        for name, entry in groups.get("", {}).items():
            if name in plain:
                values = entry.memory.view(np.float64) if entry.dtype == "float64" else to_matrix(entry)
                array = values.reshape(entry.shape).astype(entries[name].dtype)
                plain[name].CopyFrom(self._onnx.numpy_helper.from_array(array, name))
        path.write_bytes(model.SerializeToString())

    def _inlined(self, tensor: Any) -> Any:
        """A file of external data may be a link, as in the hub's cache, but must be named inside the model's folder."""
        if tensor.data_location != self._onnx.TensorProto.EXTERNAL:
            return tensor
        fields = {item.key: item.value for item in tensor.external_data}
        name, folder = PurePosixPath(fields["location"]), self.path.parent
        path = folder / name
        if name.is_absolute() or ".." in name.parts or not path.parent.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"its external data, {str(name)!r}, is outside its folder")
        if not path.is_file():
            raise ValueError(f"its external data, {str(name)!r}, is missing")
        status, offset = path.stat(), int(fields.get("offset", 0))
        length = int(fields.get("length", status.st_size - offset))
        if not 0 <= offset <= offset + length <= status.st_size:
            raise ValueError(f"its external data, {str(name)!r}, is cut off")
        self._external.add(path)
        self._sizes[status.st_dev, status.st_ino] = status.st_size
        self._taken += length
        if self._taken > _MAX_EXPANSION * sum(self._sizes.values()):
            raise ValueError("its tensors repeat their external data")
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(length)
        return self._onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)


def _entry(name: str, array: np.ndarray) -> Entry:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return Entry.of_array(name, array.dtype.name, array.shape, array.itemsize, data)


def _packing(node: Any) -> dict[str, Any]:
    """Exporters number a layer's weights, but the node keeps the layer's name, as in /layers.0/mlp/up_proj/MatMul."""
    layer = re.fullmatch(r"/(.+)/MatMul\w*", node.name)
    return {
        "MatMulNBits": {item.name: item.i for item in node.attribute},
        "inputs": [*node.input[2:], "", "", ""][:3],
        "layer": layer and f"{layer[1].replace('/', '.')}.weight",
    }


def _stored(model: Any) -> Iterator[tuple[str, Any]]:
    for graph in _all_graphs(model):
        yield from ((tensor.name, tensor) for tensor in getattr(graph, "initializer", ()))
        for sparse in getattr(graph, "sparse_initializer", ()):
            yield from ((sparse.values.name, sparse.values), (f"{sparse.values.name}.indices", sparse.indices))
        for node in (node for node in graph.node if node.op_type == "Constant"):
            yield from ((node.output[0], item.t) for item in node.attribute if item.name == "value")


def _all_graphs(model: Any) -> Iterator[Any]:
    return (inner for graph in (model.graph, *model.functions) for inner in _graphs(graph))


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
        axes = {"DequantizeLinear": settings.get("axis", 1), "QGemm": 0 if settings.get("transB") else 1}
        for at in _QUANTISED_INPUTS.get(node.op_type, ()):
            name, scale, zero = [*node.input[at:], "", "", ""][:3]
            recipes[name] = (scale, zero, axes.get(node.op_type), settings.get("block_size", 0))
    packed = {node.input[_PACKED_INPUT[node.op_type]] for node in nodes if node.op_type in _PACKED_INPUT}
    for name, (scale, zero, axis, block) in recipes.items():
        if name in arrays and scale in arrays and name not in packed:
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
