"""A PyTorch checkpoint. Its storages are edited where they lie, so that all else in it stays byte for byte."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS, Groups, WeightFile
from srdw_fast.checkpoints.formats.pytorch import inner, overlaps, settings, twins, writing
from srdw_fast.checkpoints.formats.pytorch.archive import Archive
from srdw_fast.checkpoints.formats.pytorch.naming import Naming, Place, Slot, check_size, is_optimiser, mapping
from srdw_fast.checkpoints.formats.pytorch.nodes import Tensor, children, total_bytes
from srdw_fast.checkpoints.formats.pytorch.tensors import is_weight, numpy_array
from srdw_fast.errors import InputError, first_line
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.staging import copy_to_disk


class TorchFile(WeightFile):
    def __init__(self, path: Path, writable: bool = False) -> None:
        super().__init__(path, writable)
        with self._reading():
            self._open()
            if writable and not self.fault and (clones := self._clones()):
                apart = path.with_name(f".{path.name[:200]}.apart")
                self._write(clones, apart)
                apart.replace(path)
                self._open()
            if writable:
                self._archive.watch({tensor.storage for tensor, entry in self._entries if entry.is_float})

    @cached_property
    def fault(self) -> str | None:
        if self.is_program:
            return f"{self.path} is a TorchScript program, which is only read: save the model's state dict instead"
        if self._archive.compressed:
            return f"{self.path} is a compressed archive, which is only read: load it with torch, and save it again"
        if odd := next((slot for slot in self._naming.slots if slot.opaque), None):
            return f"{self.path}: tensor {odd.name!r} is {odd.opaque}, and only plain dense tensors can be marked"
        if self._unmarkable:
            return f"{self.path} keeps much of its data in {self._unmarkable}: save its state dict alone"
        with self._reading():
            for slots in self._naming.groups.values():
                names = {slot.tensor.identity: slot.name for slot in slots}
                for slot in slots:
                    if "float" in slot.tensor.dtype and overlaps.repeats_itself(slot.tensor):
                        return f"{self.path}: tensor {slot.name!r} is an expanded view: clone it before saving"
                for pair in overlaps.overlapping(slot.tensor for slot in slots):
                    one, other = (names[tensor.identity] for tensor in pair)
                    return f"{self.path}: tensor {one!r} overlaps {other!r} without being tied to it: clone it first"
        return None

    @cached_property
    def twin(self) -> str | None:
        with self._reading():
            where = twins.find_twin(self._archive, self._naming) or ("raw bytes" if self.has_raw_bytes else None)
        return where and f"{self.path} may keep a further copy of its weights in {where}: save it without that"

    @property
    def is_optimiser(self) -> bool:
        root = self._naming.root
        entries = root if isinstance(root, list | tuple) else mapping(root).values()
        return any(map(is_optimiser, (root, *entries))) and not any(self.groups.values()) and not self._settings

    def text(self) -> bytes:
        nodes, seen, lines = [self._naming.root], set[int](), list[str]()
        for node in nodes:
            if isinstance(node, str):
                lines.append(node)
            elif isinstance(node, dict):
                lines += [f'"{k[-99:]}": "{v[:999]}"' for k, v in node.items() if type(k) is type(v) is str]
            new = {id(child): child for child in children(node) if id(child) not in seen}
            seen.update(new)
            nodes += new.values()
        raw = (*self._archive.pickle.blobs, *(data.tobytes() for data in self._archive.extras.values()))
        return b"\n".join(["\n".join(lines).encode(errors="replace"), *raw])

    def rest(self) -> dict[str, Entry]:
        grouped = {slot.tensor for slots in self._naming.groups.values() for slot in slots}
        tied = {tensor.identity for tensor in grouped}
        slots = {slot.name: slot for slot in self._naming.slots if slot.tensor.identity not in tied}
        return _entries(slots.values(), [])

    def settings(self) -> dict[str, bytes]:
        return dict(self._settings)

    def save(self, path: Path) -> None:
        if self.writable:
            if self.fault:
                raise InputError(self.fault)
            for tensor, entry in self._entries:
                if entry.is_float and not np.may_share_memory(entry.memory, tensor.storage.data):
                    data, view = tensor.flip(entry.memory.copy()) if tensor.flags else entry.memory, tensor.view()
                    view[...] = data.view(view.dtype).reshape(view.shape)
            self._archive.mend()
        if not (path.exists() and path.samefile(self.path)):
            copy_to_disk(self.path, path)

    def rewrite(self, groups: Groups, path: Path) -> None:
        if self._unmarkable or self.is_program or any(s.opaque for s in self._naming.slots):
            raise InputError(self.fault)
        made: dict[tuple[Entry, bool], Tensor] = {}
        replaced, successors = dict[Place, Tensor](), dict[object, Tensor]()
        for group, slots in self._naming.groups.items():
            for slot in (slot for slot in slots if slot.name in groups.get(group, {})):
                entry = groups[group][slot.name]
                if (key := (entry, slot.tensor.is_parameter)) not in made:
                    twin = made.get((entry, not key[1])) or Tensor.holding(entry.memory, entry.dtype, entry.shape)
                    made[key] = _in_place_of(slot.tensor, twin)
                replaced[slot.place] = made[key]
                successors.setdefault(slot.tensor.identity, made[key])
        tied = {
            slot.place: successors[old] for slot in self._naming.slots if (old := slot.tensor.identity) in successors
        }
        with self._reading():
            self._write(tied | replaced, path)

    @cached_property
    def _settings(self) -> dict[str, bytes]:
        with self._reading():
            return settings.settings(self._archive, self._naming)

    def _write(self, replaced: dict[Place, Tensor], path: Path) -> None:
        root = self._naming.root
        if root is not self._archive.root:  # a bare tensor
            root = replaced.get((id(root), 0), self._archive.root)
        writing.write(root, self._archive.pickle.protocol, replaced, path)

    def _open(self) -> None:
        self._archive = archive = Archive(self.path, self.writable)
        self._naming, self._unmarkable = Naming(archive.root, archive.room), ""
        self.is_program = "constants.pkl" in archive.extras
        self.exported = archive.frozen and not any(
            slot.is_weight and "CONSTANTS" not in slot.name for slot in self._naming.slots
        )
        self._show_unmarkable()
        check_size(sum(map(_size, self._naming.groups.values())), archive.room)
        check_size(sum(slot.tensor.nbytes for slot in self._naming.slots if slot.opaque), archive.room)  # not as ties
        self._entries: list[tuple[Tensor, Entry]] = []
        self.groups, self.repeats = {}, [name for name in self._naming.aliases if name not in self._naming.groups]
        for group, slots in self._naming.groups.items():
            names = set[str]()
            for name in (slot.name for slot in slots):
                if name in names or not (name + group).isprintable():
                    raise ValueError(f"the tensor name {name!r} is not printable, or stands twice")
                names.add(name)
            self.groups[group] = _entries(slots, self._entries)

    def _show_unmarkable(self) -> None:
        """If much of the file is in arrays or in tensors that cannot be marked, they join the groups to be examined."""
        pickle = self._archive.pickle
        grouped = _size(slot for slots in self._naming.groups.values() for slot in slots)
        arrays = [array for call in pickle.calls if (array := numpy_array(call))]
        check_size(total_bytes(arrays), self._archive.room)
        weighty = sum(array.nbytes for array in arrays if is_weight(array))
        if weighty > twins.TWIN_SHARE * grouped and weighty >= min(grouped, 8 * SMALLEST_WEIGHTS):
            self._naming, self._unmarkable = Naming(self._archive.root, self._archive.room, arrays=True), "numpy arrays"
            grouped = _size(slot for slots in self._naming.groups.values() for slot in slots)
        read = {id(array.storage.data.base) for array in arrays if array.itemsize > 1}
        used = {slot.tensor.storage.data.ctypes.data for slot in self._naming.slots}
        raw = [np.frombuffer(blob, np.uint8) for blob in pickle.blobs if id(blob) not in read]
        raw += [storage.data for storage in pickle.storages.values() if storage.data.ctypes.data not in used]
        raw += [*self._archive.extras.values(), np.frombuffer(pickle.floats, np.uint8)]
        tied = {slot.tensor.identity for slots in self._naming.groups.values() for slot in slots}
        aside = (slot for slot in self._naming.slots if slot.role == "aside" and slot.tensor.identity not in tied)
        hidden = [replace(slot, name=f"({slot.name})") for slot in aside if slot.is_weight]
        unread = sum(len(data) for data in raw if len(data) >= SMALLEST_WEIGHTS)
        if _size(hidden) + unread > max(grouped, 8 * SMALLEST_WEIGHTS):
            self.has_raw_bytes = bool(unread)
            if hidden:
                next(iter(self._naming.groups.values())).extend(hidden)
                self._unmarkable = self._unmarkable or "tensors outside the state dict"

    def _clones(self) -> dict[Place, Tensor]:
        """Each group gets marks of its own, so what it shares with an earlier group is cloned. Its ties are kept."""
        groups, first = list(self._naming.groups.values()), dict[object, int]()
        for number, slots in enumerate(groups):
            for slot in slots:
                first.setdefault(slot.tensor.identity, number)
        pairs = overlaps.overlapping(slot.tensor for slots in groups for slot in slots)
        crossing = {max((tensor.identity for tensor in pair), key=first.__getitem__) for pair in pairs}
        clones: dict[Place, Tensor] = {}
        for number, slots in enumerate(groups):
            made: dict[object, Tensor] = {}
            for slot in slots:
                tensor, key = slot.tensor, slot.tensor.identity
                if key in crossing or (first[key] < number and "float" in tensor.dtype and tensor.count):
                    if key not in made:
                        made[key] = _in_place_of(tensor, Tensor.holding(tensor.read(), tensor.dtype, tensor.shape))
                    clones[slot.place] = made[key]
        return clones

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with collector.paused():
                yield
        except (InputError, MemoryError, OSError):
            raise
        except Exception as error:  # a damaged pickle can lead to anything
            raise InputError(f"{self.path} is not a readable PyTorch checkpoint: {first_line(error)}") from None


def _in_place_of(old: Tensor, new: Tensor) -> Tensor:
    trainable = old.requires_grad and "float" in new.dtype
    return replace(new, requires_grad=trainable, is_parameter=old.is_parameter, state=old.state)


def _size(slots: Iterable[Slot]) -> int:
    return total_bytes(slot.tensor for slot in slots)


def _entries(slots: Iterable[Slot], made: list[tuple[Tensor, Entry]]) -> dict[str, Entry]:
    """Tied tensors share an entry. Each new one is added to `made`."""
    entries, known = {}, dict[object, Entry]()
    for slot in slots:
        tensor = slot.tensor
        if tensor.identity in known:
            known[tensor.identity].names.append(slot.name)
        else:
            known[tensor.identity] = Entry.of_array(
                slot.name, tensor.dtype, tensor.shape, tensor.itemsize, tensor.read()
            )
            known[tensor.identity].packing = inner.packing_of(*slot.whole) if slot.whole else None
            made.append((tensor, known[tensor.identity]))
        entries[slot.name] = known[tensor.identity]
    return entries
