"""A checkpoint's files as tensors that can be replaced, by others of any dtype and shape, and written again."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from srdw_fast.checkpoints import Checkpoint
from srdw_fast.errors import InputError
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_tensor
from srdw_fast.release.shipping import held_back, networks_in

State = dict[str, Tensor]


class Files:
    """The input is never written. `sets` has a copy of each set of weights that could be loaded alone."""

    def __init__(self, root: Path) -> None:
        self.checkpoint = checkpoint = networks_in(Checkpoint(root))
        if checkpoint.faults and not checkpoint.exported:
            raise InputError(checkpoint.faults[0])
        parts = (part.entries for part in checkpoint.parts.values())
        self._parts = [entries for entries in parts if any(len(e.shape) > 1 and e.is_float for e in entries)]
        if not self._parts:
            raise InputError(f"{root} holds no floating-point matrix")
        self.sets = [_tied(_state(entries)) for entries in self._parts]

    def write(self, sets: list[State], path: Path) -> None:
        """Writes the same files with these tensors."""
        new, made = dict[int, Entry](), dict[int, Entry]()  # by the id of an old entry's memory, and of a new tensor
        for entries, state in zip(self._parts, sets, strict=True):
            for entry in (entry for entry in entries if entry.name in state):
                if id(tensor := state[entry.name]) not in made:
                    made[id(tensor)] = _entry(entry.name, tensor)
                new[id(entry.memory)] = made[id(tensor)]
        opened = self.checkpoint.opened
        self.copy_others(path, [name for name in self.checkpoint.weight_files if name not in opened])
        for name, file in opened.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            groups = {
                group: {tensor: new[id(old.memory)] for tensor, old in entries.items() if id(old.memory) in new}
                for group, entries in file.groups.items()
            }
            file.rewrite(groups, path / name)

    def copy_others(self, path: Path, also: list[str] | None = None) -> None:
        """Copies the files that hold no weights, less those that are held back or that `path` has already."""
        root = self.checkpoint.root
        spent = {root / name for name in held_back(Checkpoint(root))}
        spent.update(other for file in self.checkpoint.opened.values() for other in file.companions)
        for name in self.checkpoint.other_files + (also or []):
            if not (path / name).exists() and root / name not in spent:
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(root / name, path / name)


def _state(entries: list[Entry]) -> State:
    readable = (entry for entry in entries if entry.is_float or hasattr(torch, entry.dtype))
    return {name: tensor for entry in readable for tensor in [to_tensor(entry, "cpu")] for name in entry.names}


def _entry(name: str, tensor: Tensor) -> Entry:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return Entry.of_array(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.itemsize, data)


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
