"""Names the tensors in a pickle's graph, and sorts them into sets of weights that could each be loaded alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS
from srdw_fast.checkpoints.formats.pytorch.nodes import MAX_DEPTH, Call, Storage, Tensor, children, total_bytes
from srdw_fast.checkpoints.formats.pytorch.tensors import is_small_weight, is_weight, numpy_array, opaque_kind

MAX_ITEMS = 4_000_000
_LETTERS_IN_AN_ITEM = 32
_OPTIMISER = {"state", "param_groups"}
_MODULE = ("_parameters", "_buffers", "_modules")
_PLAIN = ("collections.OrderedDict", "argparse.Namespace", "types.SimpleNamespace")

Place = tuple[int, Any]  # a container's id, and a key in it
Edge = tuple[str, Place, Any]


@dataclass(frozen=True, slots=True)
class Slot:
    name: str
    place: Place
    tensor: Tensor
    role: str  # "weights", "optimiser", or "aside" for what a module or a tensor holds outside the state dict
    opaque: str | None = None  # what kind of tensor these are the bytes of
    whole: tuple[Call, int] | None = None  # for its first storage: that tensor, and how many storages it has

    @property
    def is_weight(self) -> bool:
        return self.tensor.nbytes >= SMALLEST_WEIGHTS if self.opaque else is_weight(self.tensor)


def mapping(node: Any) -> dict[Any, Any]:
    """A dictionary's items, or an object's attributes."""
    return node if isinstance(node, dict) else node.items or node.attributes if isinstance(node, Call) else {}


def is_optimiser(node: Any) -> bool:
    """Its other entries, if any, must hold no tensors: or weights could hide from examination behind these two keys."""
    items = mapping(node)
    return items.keys() >= _OPTIMISER and not any(isinstance(items[key], Tensor) for key in items.keys() - _OPTIMISER)


def label(key: Any, index: int) -> str:
    parts = key if isinstance(key, tuple) else (key,)
    return f"{key}" if all(isinstance(part, str | bytes | int | float | None) for part in parts) else f"#{index}"


class Naming:
    """With `arrays`, numpy's count as tensors. All tensors together may claim `room` bytes."""

    def __init__(self, root: Any, room: int, arrays: bool = False) -> None:
        self._arrays, self._items, self._leaves = arrays, 0, dict[int, Tensor | None]()
        self.root = [root] if self._leaf(root) or opaque_kind(root) else root
        self._leading = self._leading_to_tensors()
        self.slots = list(self._walk(self.root, "", "weights", set(), set()))
        check_size(total_bytes(slot.tensor for slot in self.slots), room)
        self.aliases: dict[str, list[Slot]] = {}  # what each group would hold, were it not another's already
        self.groups = self._without_repeats(self._nested())
        if not self.groups:
            self.groups = {"": [slot for slot in self.slots if slot.role == "weights"]}
        else:  # a small head beside its backbone, say, is sealed with the first group
            grouped = {slot.tensor for slots in (*self.groups.values(), *self.aliases.values()) for slot in slots}
            small = (s for s in self.slots if s.role == "weights" and (s.opaque or is_small_weight(s.tensor)))
            first = next(iter(self.groups.values()))
            first += [replace(slot, name=f"/{slot.name}") for slot in small if slot.tensor not in grouped]

    def _nested(self) -> dict[str, list[Slot]]:
        scripted = isinstance(self.root, Call) and self.root.name.startswith("__torch__.")
        if scripted or is_optimiser(self.root) or _is_module(self.root):
            return {}
        groups = {}
        for name, place, value in self._edges(self.root)[0]:
            if name.endswith("._packed_params"):  # a quantised layer's weight and bias, in a state dict
                return {}
            if self._leaf(value) or opaque_kind(value):
                if any(slot.is_weight for slot in self._visit(name, place, value, "weights", set(), set())):
                    return {}
            elif id(value) in self._leading and value is not self.root:
                slots = [s for s in self._walk(value, "", "weights", {id(self.root)}, set()) if s.role == "weights"]
                if any(slot.is_weight for slot in slots):
                    if name in groups:
                        raise ValueError(f"the entry {name!r} stands twice")
                    groups[name] = slots
        return groups

    def _without_repeats(self, groups: dict[str, list[Slot]]) -> dict[str, list[Slot]]:
        """A group that is another once more needs no marks of its own. A shared sub-object goes to the larger."""
        places, contents, own = set[Place](), set[object](), {}
        for name, slots in sorted(groups.items(), key=lambda item: -sum(slot.tensor.count for slot in item[1])):
            content = frozenset((slot.name, slot.tensor.count and slot.tensor.identity) for slot in slots)
            own[name] = [slot for slot in slots if slot.place not in places and content not in contents]
            if len(own[name]) < len(slots):
                self.aliases[name] = [slot for slot in slots if slot.place in places or content in contents]
            places.update(slot.place for slot in slots)
            contents.add(content)
        return {name: own[name] for name in groups if name not in self.aliases or any(s.is_weight for s in own[name])}

    def _leaf(self, node: Any) -> Tensor | None:
        if isinstance(node, Tensor):
            return node
        if self._arrays and isinstance(node, Call) and id(node) not in self._leaves:
            self._leaves[id(node)] = numpy_array(node)
        return self._leaves.get(id(node))

    def _leading_to_tensors(self) -> set[int]:
        """The nodes from which a tensor can be reached. Only those are walked."""
        parents: dict[int, list[int]] = {id(self.root): []}
        waiting, found = [self.root], []
        while waiting:
            node = waiting.pop()
            if self._leaf(node) or opaque_kind(node) or isinstance(node, Storage):
                found.append(id(node))
            for child in children(node):
                if isinstance(child, Call | Tensor | Storage) or (isinstance(child, dict | list | tuple) and child):
                    if id(child) not in parents:
                        waiting.append(child)
                    parents.setdefault(id(child), []).append(id(node))
        leading = set(found)
        while found:
            new = set(parents[found.pop()]) - leading
            leading |= new
            found += new
        return leading

    def _walk(self, node: Any, prefix: str, role: str, above: set[int], seen: set[int]) -> Iterator[Slot]:
        """A container or a module is named along each path to it, as in a state dict, and all else along the first."""
        once = role == "aside" or (isinstance(node, Call) and node.name not in _PLAIN and not _is_module(node))
        if id(node) in above or (once and id(node) in seen):
            return
        if len(above) > MAX_DEPTH:
            raise ValueError(f"it nests entries more than {MAX_DEPTH} deep")
        above.add(id(node))
        seen.update([id(node)] if once else [])
        role = "optimiser" if role == "weights" and self._is_optimiser(node) else role
        for edges, own in zip(self._edges(node), (role, "aside" if role == "weights" else role), strict=True):
            for name, place, value in edges:
                if id(value) in self._leading:
                    self._spend(1 + (len(prefix) + len(name)) // _LETTERS_IN_AN_ITEM)
                    yield from self._visit(prefix + name, place, value, own, above, seen)
        above.remove(id(node))

    def _visit(self, name: str, place: Place, node: Any, role: str, above: set[int], seen: set[int]) -> Iterator[Slot]:
        if tensor := self._leaf(node):
            self._spend(4)
            yield Slot(name, place, tensor, role)
            if id(tensor.state) in self._leading:
                yield from self._walk(tensor.state, f"{name}.", "aside", above, seen)
        elif kind := opaque_kind(node):
            for number, tensor in enumerate(rows := self._bytes_in(node)):
                whole = None if number else (node, len(rows))
                yield Slot(f"{name}.{number}" if number else name, place, tensor, role, kind, whole)
        else:
            yield from self._walk(node, f"{name}.", role, above, seen)

    def _bytes_in(self, node: Call) -> list[Tensor]:
        """All the storages under a tensor that cannot be read, each as a row of bytes."""
        nodes, seen, storages = [node], {id(node)}, dict[Any, None]()
        for item in nodes:
            if isinstance(item, Tensor | Storage):
                storages[item.storage if isinstance(item, Tensor) else item] = None
            self._spend(len(under := [*children(item)]))
            new = {id(child): child for child in under if id(child) in self._leading and id(child) not in seen}
            seen.update(new)
            nodes += new.values()
        rows = []
        for storage in storages or [node]:
            if (key := ~id(storage)) not in self._leaves:
                self._leaves[key] = bytes_as_tensor(getattr(storage, "data", np.empty(0, np.uint8)))
            rows.append(self._leaves[key])
        return [row for row in rows if row]

    def _edges(self, node: Any) -> tuple[list[Edge], list[Edge]]:
        """What a node holds: its own, and what it holds aside."""
        if not isinstance(node, Call):
            return self._contents(node), []
        if _is_module(node):
            attributes = node.attributes
            own = [edge for table in _MODULE for edge in self._contents(mapping(attributes.get(table)))]
            passing = set[str]()
            match attributes.get("_non_persistent_buffers_set"):
                case Call(arguments=(list(names),)):
                    self._spend(len(names))
                    passing = {name for name in names if isinstance(name, str)}
            aside = [edge for edge in self._contents(attributes) if edge[0] not in _MODULE]
            return [edge for edge in own if edge[0] not in passing], aside + [e for e in own if e[0] in passing]
        held = self._contents(node.items) + self._contents(node.appended)
        state = self._contents(node.attributes or node.states)
        if node.items or node.appended:  # some dictionaries keep each item as an attribute too
            return held, [edge for edge in state if edge[0] not in node.items] + self._contents(node.arguments, "#")
        return state + self._contents(node.arguments, "#" if state else ""), []

    def _contents(self, node: Any, mark: str = "") -> list[Edge]:
        if not isinstance(node, dict | list | tuple):
            return []
        self._spend(len(node))
        pairs = enumerate(node.items() if isinstance(node, dict) else enumerate(node))
        return [(mark + label(k, at), (id(node), k), value) for at, (k, value) in pairs if id(value) in self._leading]

    def _is_optimiser(self, node: Any) -> bool:
        self._spend(len(mapping(node)))
        return is_optimiser(node)

    def _spend(self, items: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise ValueError(f"it has more than {MAX_ITEMS:,} entries")


def check_size(claimed: int, room: int) -> None:
    if claimed > room:
        raise ValueError(f"it claims {claimed:,} bytes of tensors, far more than the file holds")


def bytes_as_tensor(data: np.ndarray) -> Tensor:
    return Tensor.holding(data, "uint8", (len(data), 1))


def _is_module(node: Any) -> bool:
    return isinstance(node, Call) and "_modules" in node.attributes and "_parameters" in node.attributes
