"""A model on disk: a weight file, or a folder with weight files and others."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from srdw_fast.checkpoints import contents, folder, shards
from srdw_fast.checkpoints.formats import FOREIGN, SMALLEST_WEIGHTS, Groups, WeightFile, format_by_name, format_of
from srdw_fast.checkpoints.parts import beside
from srdw_fast.errors import InputError, UnknownFormatError
from srdw_fast.files import head
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_tensor
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.owners import owners_file
from srdw_fast.staging import copy_to_disk

if TYPE_CHECKING:
    import torch

MAX_PARTS = 256
# The names under which libraries and training scripts save a network.
NETWORK_FILE = re.compile(r"model|weights|adapter|lora|(?<![a-z])ema|checkpoint|ckpt|consolidated", re.IGNORECASE)
_LOADED_FILE = re.compile(r"(diffusion_)?(pytorch_|adapter_)?model[-.]")
_UNREAD_SHARE = 0.1  # of the weights' size: even a 4-bit twin of float32 weights is larger


class Checkpoint:
    """Each *part* is a set of weights that could be loaded alone, so each gets marks of its own.

    Most checkpoints have one. A second copy of the weights, an EMA, or a pipeline's several networks make more.
    Files named in `data` are not opened as weights. With `apart`, shards make one part only if they have an index of
    the usual name, which is how 0.2.0 marked them.
    """

    def __init__(self, root: Path, writable: bool = False, data: Collection[str] = (), apart: bool = False) -> None:
        self.root, self._writable, self._data, self.apart = root, writable, frozenset(data), apart
        self.parts: dict[str, Weights] = {}  # largest first
        self.files_of: dict[str, list[str]] = {}  # each part's file, or its shards and their index
        self.opened: dict[str, WeightFile] = {}  # the parts' files, without the indexes
        self.other_files: list[str] = []
        self.closed: dict[str, str] = {}  # broken links and the like, each with what it is
        self.unreadable: dict[str, str] = {}  # other files that are named like weights, each with its error
        self.faults_of: dict[str, str] = {}  # by file: what keeps it from being marked, but not from being examined
        self.notes: list[str] = []
        self._aside: dict[str, Weights] = {}
        self.regrouped = False  # whether `apart` would give other parts
        if root.is_dir():
            self._open_folder()
        else:
            file = format_of(root).open(root, writable)
            self._add("", file.groups, {"": file})
        if not self.parts:
            raise InputError(f"{root} holds no safetensors or PyTorch weights")
        by_size = sorted(self.parts.items(), key=lambda item: -sum(entry.count for entry in item[1].entries))
        self.parts = dict(by_size)
        if len(self.parts) > MAX_PARTS:
            raise InputError(f"{root} holds {len(self.parts):,} sets of weights; the limit is {MAX_PARTS}")

    @property
    def weight_files(self) -> list[str]:
        """With their indexes."""
        return list(dict.fromkeys(name for names in self.files_of.values() for name in names))

    @property
    def faults(self) -> list[str]:
        return list(self.faults_of.values())

    @property
    def exported(self) -> bool:
        """Whether it is in a format that renames and transposes, such as ONNX."""
        return any(file.exported for file in self.opened.values())

    @property
    def repeats_itself(self) -> bool:
        """Whether a file has one dictionary of weights under two entries. Version 0.2.0 took that for two parts."""
        return any(file.repeats for file in self.opened.values())

    @cached_property
    def has_pickles(self) -> bool:
        return any(format_of(file.path).name == "PyTorch" for file in self.opened.values())

    @cached_property
    def unread(self) -> list[str]:
        """What may hold weights, but was not opened. Many small files count as one large one."""
        used = {path for file in self.opened.values() for path in file.companions}
        names = [name for name in self.other_files if name not in self._data and self.root / name not in used]
        sizes = {name: contents.opaque_bytes(self.root / name) for name in names}
        sizes = {name: size for name, size in sizes.items() if size and not owners_file(self.root / name)}
        largest = max(sum(entry.nbytes for entry in part.entries) for part in self.parts.values())
        much = sum(sizes.values()) >= max(_UNREAD_SHARE * largest, SMALLEST_WEIGHTS)
        unread = [name for name in names if _is_foreign(name) or self._is_absent(name) or (much and name in sizes)]
        unread += [name for file in self.opened.values() for name in file.unread]
        return unread + [name for name in self.closed if self._may_hide_weights(name)] + self.raw_bytes

    @property
    def raw_bytes(self) -> list[str]:
        """What is unread inside the weight files themselves."""
        return [f"{name}:(raw bytes)".lstrip(":") for name, file in self.opened.items() if file.has_raw_bytes]

    @cached_property
    def optimiser_files(self) -> set[str]:
        """The other files that hold nothing but an optimiser's state, and so decide no behaviour."""
        found = set[str]()
        for name in self.other_files:
            if (kind := format_by_name(name)) and kind.name == "PyTorch":
                with suppress(InputError):
                    found.update([name] if kind.open(self.root / name).is_optimiser else [])
        return found

    def rest(self) -> Weights:
        """The tensors that pickles hold beside the parts. They get no marks, but the manifest covers them."""
        files = self.opened.items()
        rest = {f"{name}:{tensor}".lstrip(":"): entry for name, file in files for tensor, entry in file.rest().items()}
        return Weights.of_entries(_named(rest), writable=False)

    def settings(self) -> dict[str, bytes]:
        """The digest of all else in the weight files that can decide behaviour."""
        files = self.opened.items()
        own = {f"{name}:{key}" if name else key: sha for name, file in files for key, sha in file.settings().items()}
        return own | {name: _digest(weights) for name, weights in self._aside.items()}

    def set_aside(self, parts: Iterable[str]) -> None:
        """These parts, such as masks in a network's own file, are data: from now on they count as settings."""
        self._aside |= {name: self.parts.pop(name) for name in list(parts)}

    def tensors(self, device: str = "cpu") -> dict[str, "torch.Tensor"]:
        """A copy of the largest part, as a state dict."""
        return {
            name: tensor
            for entry in next(iter(self.parts.values())).read()
            for tensor in [to_tensor(entry, device)]
            for name in entry.names
        }

    def save(self, path: Path) -> None:
        """Writes the checkpoint as it is now. `path` may be its own root."""
        for name in self.weight_files + self.other_files:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            if name in self.opened:
                self.opened[name].save(path / name)
            elif path != self.root:
                copy_to_disk(self.root / name, path / name)

    def _open_folder(self) -> None:
        listing = folder.listing(self.root)
        self.closed, names = listing.closed, [name for name in listing.files if name not in self._data]
        self._open_indexed(names)
        taken = set(self.weight_files)
        named = [name for name in names if name not in taken and (kind := format_by_name(name)) and kind.markable]
        if not self.apart:
            self._open_numbered(named)
        self._open_loose(named)
        if not self.parts:  # exports, and weights under any name
            self._open_loose([name for name in names if name not in self.unreadable and self._has_format(name)])
        if not (self.parts or self.unreadable or self.faults_of or any(map(_is_foreign, names))):
            for name in named[:MAX_PARTS]:  # a network of small tensors, such as an adapter of low rank
                if (file := self._open(name)) and any(e.is_float for own in file.groups.values() for e in own.values()):
                    self._add(name, file.groups, {name: file})
        taken = set(self.weight_files)
        self.other_files = [name for name in listing.files if name not in taken]
        for name, what in self.closed.items():
            if format_by_name(name):
                self.faults_of[name] = f"{self.root / name} {what}"
        self.faults_of |= {name: error for name, error in self.unreadable.items() if self._is_lost_network(name)}
        if not self.parts:
            self._explain_emptiness()

    def _explain_emptiness(self) -> None:
        if self.unreadable:
            raise InputError(self.unreadable[max(self.unreadable, key=self._size)])
        if self.faults:
            raise InputError(self.faults[0])
        if foreign := next(filter(_is_foreign, self.other_files), None):
            raise UnknownFormatError(
                f"{self.root} has weights only in formats that cannot be read, such as {foreign}: "
                "convert them to safetensors"
            )
        for name, what in self.closed.items():
            raise InputError(f"{self.root} holds no safetensors or PyTorch weights, and {name} {what}")

    def _open_indexed(self, names: list[str]) -> None:
        indexes = [name for name in names if shards.USUAL_INDEX.search(name)]
        if not self.apart:
            others = (name for name in names if not shards.USUAL_INDEX.search(name))
            indexes += [name for name in others if shards.is_index(self.root / name)]
        present = {name.casefold(): name for name in names} | {name: name for name in names}
        with_weights = {PurePosixPath(name).parent for name in names if format_by_name(name)}
        for index in indexes:
            usual = bool(shards.USUAL_INDEX.search(index))
            try:
                places = shards.read_index(self.root / index)
            except InputError as error:
                if usual:
                    self.faults_of[index] = str(error)
                continue
            paths = {shard: str(PurePosixPath(index).with_name(shard)) for shard in sorted(set(places.values()))}
            files = {shard: present.get(path) or present.get(path.casefold()) for shard, path in paths.items()}
            if any(name in self.opened or _is_foreign(name or shard) for shard, name in files.items()):
                continue  # a second index of the same shards, or one for another framework
            if any(files.values()) or (usual and PurePosixPath(index).parent not in with_weights):
                self._open_shards(index, places, files)
                self.regrouped |= not usual

    def _open_shards(self, index: str, places: dict[str, str], names: dict[str, str | None]) -> None:
        tensors, files = {}, {}
        for shard, name in names.items():
            if name is None:
                self.faults_of.setdefault(index, f"{self.root / index} names the shard {shard!r}, which is missing")
            elif file := self._open(name):
                files[name] = file
                for tensor, entry in (item for group in file.groups.values() for item in group.items()):
                    if places.get(tensor) != shard:  # loaders differ on whether they read it, so it is covered too
                        self.notes.append(f"{name} holds {tensor!r}, which the index does not place there")
                    tensors[tensor if places.get(tensor) == shard else f"{tensor}@{shard}"] = entry
            else:
                self.faults_of.setdefault(index, self.unreadable[name])
        if lost := places.keys() - tensors.keys():
            fault = f"{self.root / index} lists the tensor {min(lost)!r}, which is not in its shard"
            self.faults_of.setdefault(index, fault)
        if tensors:
            self._add(index.removesuffix(".json").replace(".index", ""), {"": tensors}, files, index)

    def _open_numbered(self, names: list[str]) -> None:
        """Numbered files are shards if no two have a tensor of the same name."""
        for whole, run, count in shards.series(names):
            if not self.opened.keys().isdisjoint(run) or not any(contents.may_hold_tensors(self.root / n) for n in run):
                continue
            tensors, files = dict[str, Entry](), {}
            for name in run:
                if file := self._open(name):
                    own = next(iter(file.groups.values()), {})
                    if len(file.groups) > 1 or not tensors.keys().isdisjoint(own):
                        break
                    tensors |= own
                    files[name] = file
            else:
                if len(files) > 1 and _has_weights(tensors.values()):
                    self._add(whole, {"": tensors}, files)
                    self.regrouped = True
                    self.notes.append(f"no index names {run[0]} and its like: they count as shards of one model")
                    if len(files) < count:
                        self.faults_of[run[0]] = f"{self.root / whole} has {len(files)} of its {count} shards"

    def _open_loose(self, names: list[str]) -> None:
        """Opens files that are no shards. Past the limit on parts, the least likely to be networks stay unread."""
        indexes = [name for name in self.weight_files if name not in self.opened]
        if len(names) > MAX_PARTS:
            names = sorted(names, key=lambda name: (not NETWORK_FILE.search(name), -self._size(name)))
        for name in (name for name in names if name not in self.opened and len(self.parts) < MAX_PARTS):
            if not (_is_foreign(name) or contents.may_hold_tensors(self.root / name)) and self._has_format(name):
                continue  # an export may be small, with its tensors in other files
            if any(self.root / name in file.companions for file in self.opened.values()):
                continue
            if file := self._open(name):
                groups = {group: tensors for group, tensors in file.groups.items() if _has_weights(tensors.values())}
                if groups and any(beside(index, name) for index in indexes):
                    self.notes.append(f"no index names {name}: it counts as a set of weights of its own")
                if groups:
                    self._add(name, groups, {name: file})

    def _open(self, name: str) -> WeightFile | None:
        path = self.root / name
        try:
            kind, named = format_of(path), format_by_name(name)
            if not kind.markable and kind != named:  # a .bin file of some other kind
                raise InputError(f"{path} is neither safetensors nor a PyTorch checkpoint")
            return kind.open(path, self._writable)
        except InputError as error:
            self.unreadable[name] = str(error)
            return None

    def _add(self, stem: str, groups: Groups, files: dict[str, WeightFile], *index: str) -> None:
        self.opened |= files
        self.faults_of |= {name: file.fault for name, file in files.items() if file.fault}
        self.notes += [note for file in files.values() for note in file.notes]
        for group, tensors in groups.items():
            name = ":".join(filter(None, (stem, group if len(groups) > 1 else "")))
            while name in self.parts:  # a whole file beside the shards of the same name
                name += "+"
            self.parts[name] = Weights.of_entries(_named(tensors), self._writable)
            self.files_of[name] = [*index, *files]

    def _has_format(self, name: str) -> bool:
        try:
            kind = format_of(self.root / name)
        except InputError:
            return False
        return kind.markable or kind == format_by_name(name)

    def _is_absent(self, name: str) -> bool:
        """Whether only a pointer stands in the place of weights."""
        return name in self.unreadable and head(self.root / name).startswith(contents.LFS_POINTER)

    def _is_lost_network(self, name: str) -> bool:
        """Whether the model would lack a network without this unreadable file."""
        usual = bool(_LOADED_FILE.match(PurePosixPath(name).name))
        if name.lower().endswith(".safetensors"):
            return usual or self._size(name) >= SMALLEST_WEIGHTS
        damaged = self._has_format(name) or self._size(name) < SMALLEST_WEIGHTS  # and not another program's file
        return usual and damaged and not any(beside(name, other) for other in self.opened)

    def _may_hide_weights(self, name: str) -> bool:
        return bool(format_by_name(name)) or _is_foreign(name) or self.closed[name] == folder.FORBIDDEN

    def _size(self, name: str) -> int:
        return (self.root / name).stat().st_size


def _named(tensors: Mapping[str, Entry]) -> list[Entry]:
    """One entry for each tie, over the same memory, with the names that it has here."""
    names = dict[Entry, list[str]]()
    for name, entry in tensors.items():
        names.setdefault(entry, []).append(name)
    return [entry if entry.names == own else replace(entry, names=own) for entry, own in names.items()]


def _digest(weights: Weights) -> bytes:
    digest = hashlib.sha256()
    for entry in sorted(weights.entries, key=lambda entry: entry.name):
        digest.update(repr((sorted(entry.names), entry.dtype, entry.shape)).encode())
        digest.update(entry.memory)
    return digest.digest()


def _is_foreign(name: str) -> bool:
    return PurePosixPath(name.lower()).suffix in FOREIGN


def _has_weights(entries: Iterable[Entry]) -> bool:
    """Some tensor is large, and is no plain table of integers, such as a vocabulary's."""
    large = (entry for entry in entries if entry.count >= SMALLEST_WEIGHTS // 2)
    return any(not e.dtype.endswith(("int64", "bool")) and ("float" in e.dtype or len(e.shape) > 1) for e in large)
