"""A checkpoint's files as tensors that can be replaced, by others of any dtype and shape, and written again."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from srdw_fast.checkpoints import Checkpoint, folder, kinds, onnx_file
from srdw_fast.checkpoints.torch_file import TorchFile
from srdw_fast.errors import InputError
from srdw_fast.extras import require
from srdw_fast.marks.hosts import is_large

State = dict[str, Tensor]
_Opened = tuple[Mapping[str, State], Callable[[Path], None]]  # a file's groups of tensors, and what saves them


class Files:
    """The input is mapped, never written. `sets` has each set of weights that could be loaded alone."""

    def __init__(self, root: Path) -> None:
        self.checkpoint = checkpoint = Checkpoint(root)
        if checkpoint.faults and not checkpoint.exported:
            raise InputError(checkpoint.faults[0])
        self._indexes = [name for name in checkpoint.weight_files if kinds.INDEX.search(name)]
        index_of = {
            str(PurePosixPath(index).with_name(shard)): index
            for index in self._indexes
            for shard in folder.read_index(root / index).values()
        }
        self._savers, sets = {}, dict[object, State]()
        for name in (name for name in checkpoint.weight_files if name not in self._indexes):
            groups, self._savers[name] = _OPENERS[kinds.kind_of(root / name)](root / name)
            for group, tensors in groups.items():
                found = sets.setdefault(index_of.get(name, (name, group)), {})
                if twice := found.keys() & tensors.keys():
                    raise InputError(f"{root} has the tensor {min(twice)!r} in two shards")
                found.update(tensors)
        self._stored = [s for s in sets.values() if any(t.ndim > 1 and t.is_floating_point() for t in s.values())]
        if not self._stored:
            raise InputError(f"{root} holds no floating-point matrix")
        self.sets = [_tied(state) for state in self._stored]

    def write(self, sets: list[State], path: Path) -> None:
        """Writes the same files with these tensors. Afterwards the object is spent."""
        for stored, new in zip(self._stored, sets, strict=True):
            for name, tensor in stored.items():
                tensor.data = new[name]
        self.copy_others(path, self._indexes)
        for name, save in self._savers.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            save(path / name)

    def copy_others(self, path: Path, also: list[str] | None = None) -> None:
        """Copies the files that hold no weights, less those that `path` has already."""
        for name in self.checkpoint.other_files + (also or []):
            if not (path / name).exists():
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.checkpoint.root / name, path / name)


def _tied(state: State) -> State:
    """Equal matrices are a tie that saving has undone."""
    tied, seen = dict(state), dict[object, Tensor]()
    for name, tensor in state.items():
        if tensor.ndim > 1 and tensor.numel() and tensor.is_floating_point() and tensor.layout == torch.strided:
            start = tuple(tensor[(0,) * (tensor.ndim - 1)][:8].tolist())
            first = seen.setdefault((tensor.dtype, tensor.shape, start), tensor)
            if first is not tensor and any(start) and torch.equal(first, tensor):
                tied[name] = first
    return tied


def _safetensors(path: Path) -> _Opened:
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def save(target: Path) -> None:
        apart, addresses = {}, set()
        for name, tensor in tensors.items():  # The format has no ties.
            apart[name] = (tensor.clone() if tensor.data_ptr() in addresses else tensor).contiguous()
            addresses.add(tensor.data_ptr())
        target.touch()
        mode = target.stat().st_mode
        save_file(apart, target, metadata)
        target.chmod(mode)  # It would be private.

    return {"": tensors}, save


def _torch(path: Path) -> _Opened:
    file = TorchFile(path)
    return file.groups, file.save


def _onnx(path: Path) -> _Opened:
    """The graph fixes each dtype, so a cast is rounded and stored in the old one."""
    onnx = require("onnx", f"reading {path}")
    entries = onnx_file.read_tensors(path)
    if sum(entry.nbytes for entry in entries) >= onnx_file.MAX_BYTES:
        raise InputError(f"{path} has over {onnx_file.MAX_BYTES:,} bytes of weights: attack them before the export")
    model, floats = onnx.load(path), (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
    stored = {item.name: item for item in model.graph.initializer if item.data_type in floats}
    if hidden := [entry.name for entry in entries if is_large(entry) and entry.name not in stored]:
        raise InputError(f"{path} has {hidden[0]!r} quantised or inside a node: attack the weights before the export")
    tensors = {name: torch.from_numpy(np.array(onnx.numpy_helper.to_array(item))) for name, item in stored.items()}
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}

    def save(target: Path) -> None:
        for name, item in stored.items():
            item.CopyFrom(onnx.numpy_helper.from_array(tensors[name].to(dtypes[name]).numpy(), name))
        target.write_bytes(model.SerializeToString())

    return {"": tensors}, save


_OPENERS = {"safetensors": _safetensors, "torch": _torch, "onnx": _onnx}
