"""A model on disk: a weight file, or a folder with weight files and others."""

import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from srdw_fast.checkpoints import folder, kinds, onnx_file, safetensors_file
from srdw_fast.checkpoints.parts import beside
from srdw_fast.errors import InputError
from srdw_fast.files import PUBLIC_KEY, owners_file
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.transfers import to_tensor
from srdw_fast.ops.weights import Weights
from srdw_fast.staging import copy_to_disk

if TYPE_CHECKING:
    import torch

    from srdw_fast.checkpoints.torch_file import TorchFile

MAX_PARTS = 256


class Checkpoint:
    """Each *part* is a set of weights that could be loaded alone, so each gets marks of its own.

    Most checkpoints have one. A second copy of the weights, an EMA, or a pipeline's several networks make more.
    """

    def __init__(self, root: Path, writable: bool = False) -> None:
        self.root, self._writable = root, writable
        self.parts: dict[str, Weights] = {}  # largest first
        self.weight_files: list[str] = []  # with their indexes
        self.other_files: list[str] = []
        self.private: dict[str, str] = {}  # the owner's own files, each with what it is
        self.unread: list[str] = []  # files that may hold weights, but cannot be opened
        self.notes: list[str] = []
        self.faults: list[str] = []  # they keep a checkpoint from being marked, but not from being examined
        self.exported = False  # to ONNX, which renames and transposes
        self._pickles: dict[str, TorchFile] = {}
        if root.is_dir():
            self._open_folder()
        else:
            self._add("", self._groups(""))
            self.weight_files.append("")
        if not self.parts:
            raise InputError(f"{root} holds no safetensors or PyTorch weights")
        by_size = sorted(self.parts.items(), key=lambda item: -sum(entry.count for entry in item[1].entries))
        self.parts = dict(by_size)
        if len(self.parts) > MAX_PARTS:
            raise InputError(f"{root} holds {len(self.parts):,} sets of weights; the limit is {MAX_PARTS}")

    @property
    def has_pickles(self) -> bool:
        return bool(self._pickles)

    def rest(self) -> Weights:
        """The tensors that pickles hold beside the parts. They get no marks, but the manifest covers them."""
        rest = {
            f"{file}:{name}".lstrip(":"): t
            for file, pickle in self._pickles.items()
            for name, t in pickle.rest().items()
        }
        return Weights(rest) if rest else Weights.of_entries([], writable=False)

    def tensors(self, device: str = "cpu") -> dict[str, "torch.Tensor"]:
        """A copy of the largest part, as a state dict."""
        return {
            name: tensor
            for entry in next(iter(self.parts.values())).read()
            for tensor in [to_tensor(entry, device)]
            for name in entry.names
        }

    def working_copy(self, path: Path) -> "Checkpoint":
        """A writable copy at `path`, without the files that must not be shipped."""
        if self.faults:
            raise InputError(self.faults[0])
        self._copy_files(path, self.weight_files + self.other_files, shutil.copyfile)
        return Checkpoint(path, writable=True)

    def refuse_twins(self) -> None:
        for pickle in self._pickles.values():
            if twin := pickle.unmarked_twin():
                raise InputError(
                    f"{pickle.path} keeps a further copy of its weights in {twin!r}: save it without that entry"
                )

    def save(self, path: Path) -> None:
        """Writes the checkpoint as it is now. At its own root, only pickles need that: the rest was edited in place."""
        if path != self.root:
            names = [name for name in self.weight_files + self.other_files if name not in self._pickles]
            self._copy_files(path, names, copy_to_disk)
        for name, pickle in self._pickles.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).unlink(missing_ok=True)  # its tensors may be mapped from the old file
            pickle.save(path / name)

    def _copy_files(self, path: Path, names: Iterable[str], copy: Callable[[Path, Path], object]) -> None:
        for name in names:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            copy(self.root / name, path / name)

    def _open_folder(self) -> None:
        names = folder.list_files(self.root)
        for name in names:
            if kinds.INDEX.search(name):
                self._open_shards(name, set(names))
        unreadable, indexed = {}, set(self.weight_files)
        for name in (name for name in names if name not in indexed):
            path = self.root / name
            if kinds.kind_by_name(name):
                try:
                    if self._open_loose(name):
                        continue
                except InputError as error:
                    if kinds.kind_by_name(name) == "safetensors" and kinds.may_hold_weights(path):
                        raise
                    unreadable[name] = error
            self.other_files.append(name)
        if not self.parts:
            for name in [name for name in self.other_files if name.lower().endswith(".onnx")]:
                self._add(name, self._groups(name))
                self.other_files.remove(name)
                self.weight_files.append(name)
        if unreadable and not self.parts:
            raise max(unreadable.items(), key=lambda item: (self.root / item[0]).stat().st_size)[1]
        largest = max((sum(entry.nbytes for entry in part.entries) for part in self.parts.values()), default=0)
        for name in self.other_files:
            if (what := owners_file(self.root / name)) and what != PUBLIC_KEY:
                self.private[name] = what
            elif kinds.may_be_twin(self.root / name, largest):
                self.unread.append(name)
        left_out = {*self.private, *self.unread}
        self.other_files = [name for name in self.other_files if name not in left_out]

    def _open_loose(self, name: str) -> bool:
        """Opens a file that no index names, and says whether it holds weights."""
        if kinds.kind_of(self.root / name) == "onnx":  # a .bin file of some other kind
            raise InputError(f"{self.root / name} is neither safetensors nor a PyTorch checkpoint")
        if not kinds.may_hold_weights(self.root / name):
            return False
        groups = {group: tensors for group, tensors in self._groups(name).items() if _has_weights(tensors)}
        if not groups:
            self._pickles.pop(name, None)
            return False
        if any(kinds.INDEX.search(other) and beside(other, name) for other in self.weight_files):
            self.notes.append(f"no index names {name}: it counts as a set of weights of its own")
        self._add(name, groups)
        self.weight_files.append(name)
        return True

    def _open_shards(self, index: str, present: set[str]) -> None:
        shards, tensors = folder.read_index(self.root / index), {}
        self.weight_files.append(index)
        for shard in sorted(set(shards.values())):
            name = str(PurePosixPath(index).with_name(shard))
            if name not in present:
                self.faults.append(f"{self.root / index} names the shard {shard!r}, which is missing")
                continue
            if name in self.weight_files:
                raise InputError(f"{self.root} has two indexes that name the shard {shard!r}")
            self.weight_files.append(name)
            for tensor, value in (item for group in self._groups(name).values() for item in group.items()):
                if shards.get(tensor) != shard:  # loaders differ on whether they read it, so it is covered too
                    self.notes.append(f"{name} holds {tensor!r}, which the index does not place there")
                tensors[tensor if shards.get(tensor) == shard else f"{tensor}@{shard}"] = value
        if lost := shards.keys() - tensors.keys():
            self.faults.append(f"{self.root / index} lists the tensor {min(lost)!r}, which is not in its shard")
        if tensors:
            self._add(index.removesuffix(".json").replace(".index", ""), {"": tensors})

    def _groups(self, name: str) -> dict[str, dict[str, Any]]:
        """A file's tensors: entries for safetensors, torch tensors for a pickle."""
        path = self.root / name
        kind = kinds.kind_of(path)
        if kind == "onnx":
            self.exported = True
            self.faults.append(f"{path} is ONNX, which is only read: mark or restore the weights, then export them")
            return {"": {entry.name: entry for entry in onnx_file.read_tensors(path)}}
        if kind == "safetensors":
            return {"": {entry.name: entry for entry in safetensors_file.map_tensors(path, self._writable)}}
        from srdw_fast.checkpoints.torch_file import TorchFile

        self._pickles[name] = TorchFile(path)
        return self._pickles[name].groups

    def _add(self, file: str, groups: Mapping[str, dict[str, Any]]) -> None:
        for group, tensors in groups.items():
            name = ":".join(filter(None, (file, group if len(groups) > 1 else "")))
            while name in self.parts:  # a whole file beside the shards of the same name
                name += "+"
            entries = [value for value in tensors.values() if isinstance(value, Entry)]
            if tensors and not entries:
                self.parts[name] = Weights(tensors)
                continue
            if len(entries) < len(tensors):
                raise InputError(f"{self.root / file} mixes safetensors and PyTorch shards")
            for tensor, entry in tensors.items():
                entry.names = [tensor]
            self.parts[name] = Weights.of_entries(entries, self._writable)


def _has_weights(tensors: dict[str, Any]) -> bool:
    """Some tensor is large, and is no plain table of integers, such as a vocabulary's."""
    large = (tensor for tensor in tensors.values() if math.prod(tensor.shape) >= kinds.SMALLEST_WEIGHTS // 2)
    return any(
        not str(tensor.dtype).endswith(("int64", "bool")) and ("float" in str(tensor.dtype) or len(tensor.shape) > 1)
        for tensor in large
    )
