"""Digests of all in a pickle that is neither a marked tensor nor an optimiser's state."""

import hashlib
import re
import struct
from collections.abc import Iterable
from typing import Any

from srdw_fast.checkpoints.formats.pytorch.archive import Archive
from srdw_fast.checkpoints.formats.pytorch.naming import Naming, Place, is_optimiser, label, mapping
from srdw_fast.checkpoints.formats.pytorch.nodes import MAX_DEPTH, Call, Global, Storage, Tensor
from srdw_fast.checkpoints.formats.pytorch.overlaps import overlapping
from srdw_fast.checkpoints.formats.pytorch.tensors import numpy_array

CALLS = "(calls while loading)"
_NOTHING = b""  # the digest of what is left out
_OPTIMISER = re.compile(r"optim(i[sz]ers?)?(?![a-z])")
# What tensors and optimisers are made of. Importing or calling these does nothing but make a value.
_HARMLESS = re.compile(
    r"collections\.(OrderedDict|defaultdict|Counter)|builtins\.(dict|list|tuple|set|frozenset|int|long|float|bytes)"
    r"|_codecs\.encode|typing\.Any"
    r"|numpy\.(dtype|ndarray|core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))"
    r"|omegaconf\.(listconfig\.ListConfig|dictconfig\.DictConfig|nodes\.[A-Z]\w*Node|base\.(Container)?Metadata)"
    r"|torch\.(\w+Storage|storage\.UntypedStorage|Size|device|Tensor|bool|(b?float|u?int|b?complex|bits)\d\w*)"
    r"|torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|device_tensor_from_cpu_tensor)"
    r"|torch\._tensor\._rebuild_from_type_v2|torch\.optim\.[a-z_]+\.[A-Z]\w*"
)


def settings(archive: Archive, naming: Naming) -> dict[str, bytes]:
    """One digest for each entry at the top. They depend on values alone, not on how the pickle spells them."""
    digests, root = _Digests(naming), naming.root
    found: dict[str, bytes] = {}
    if isinstance(root, dict) or _is_ordered(root):
        items = root.items if isinstance(root, Call) else mapping(root)
        entries = [(label(key, at), key, value) for at, (key, value) in enumerate(items.items())]
        digests.enter(root, "")
        for name, key, value in sorted(entries, key=lambda entry: entry[0]):
            optimiser = key in ("state", "param_groups") and is_optimiser(items)
            emptied = _OPTIMISER.search(name.lower()) and value in (None, {}, [], ())
            if optimiser or emptied or ("optim" in name.lower() and is_optimiser(value)):
                continue
            if digest := digests.at((id(items), key), value, name):
                found[name] = _hash(found.get(name, b""), digests.of(key, name), digest)
        if isinstance(root, Call) and (states := _states(root)):
            found["(attributes)"] = digests.of(states, "")
    elif digest := digests.of(root, ""):
        found["(the saved object)"] = digest
    for name, slots in naming.aliases.items():
        tied = sorted(_hash(slot.name, digests.of(slot.tensor, "")) for slot in slots)
        found[name] = _hash(found.get(name, b""), *tied)
    calls = [call for call in archive.pickle.calls if not digests.covers(call) and not _is_harmless(call)]
    strays = [digests.of(call, CALLS) for call in calls]
    imports = (item for item in archive.pickle.globals.values() if not _HARMLESS.fullmatch(item.name))
    if strays := strays + [digests.of(item, CALLS) for item in imports if not digests.covers(item)]:
        found[CALLS] = _hash(found.get(CALLS, b""), *sorted(strays))
    for name, data in archive.extras.items():
        found[f"(member {name})"] = _hash(found.get(f"(member {name})", b""), data.data)
    return {name if name.isprintable() else ascii(name): digest for name, digest in found.items()}


class _Digests:
    """Each node is hashed once. A reference to a node that is still being hashed stands for the path to it."""

    def __init__(self, naming: Naming) -> None:
        grouped = [(group, slot) for group, slots in naming.groups.items() for slot in slots if not slot.opaque]
        self._places = {slot.place for _, slot in grouped}
        self._known: dict[int, bytes] = {}
        self._kept: list[Any] = []  # so that no id is used twice
        self._depth = 0
        self._contents: dict[object, bytes] = {}
        for group, slot in sorted(grouped, key=lambda item: (item[0], item[1].name)):
            self._contents.setdefault(slot.tensor.identity, _hash("tied", group, slot.name))
        marked = dict(self._contents)
        for pair in overlapping(slot.tensor for slot in naming.slots) if len(naming.slots) > len(grouped) else ():
            for one, other in (pair, pair[::-1]):  # marks would change the values of a view into the weights
                if one.identity in marked and other.identity not in marked:
                    view = repr((other.start - one.start, other.dtype, other.shape, other.strides, other.flags))
                    self._contents.setdefault(other.identity, _hash(marked[one.identity], view))

    def covers(self, node: Any) -> bool:
        return bool(self._known.get(id(node)))

    def enter(self, node: Any, path: str | bytes) -> bytes:
        self._kept.append(node)
        self._known[id(node)] = digest = _hash("above", path)
        return digest

    def at(self, place: Place, node: Any, path: str | bytes) -> bytes:
        if place in self._places and isinstance(node, Tensor):
            return self.of(node.state, path) if node.state else _NOTHING
        return self.of(node, path)

    def of(self, node: Any, path: str | bytes) -> bytes:
        if isinstance(node, float):
            return b"f" + struct.pack("<d", node)
        if node is None or (isinstance(node, int) and node.bit_length() < 64):
            return f"i{node}".encode()
        if id(node) not in self._known:
            if self._depth > MAX_DEPTH:
                raise ValueError(f"it nests entries more than {MAX_DEPTH} deep")
            self._depth += 1
            self._known[id(node)] = self._digest(node, self.enter(node, path))
            self._depth -= 1
        return self._known[id(node)]

    def _digest(self, node: Any, path: bytes) -> bytes:
        match node:
            case str() | bytes():
                return _hash(type(node).__name__, node)
            case int():
                return _hash("int", hex(node))
            case Global():
                return _hash("global", node.name)
            case Storage():
                return _hash("storage", node.dtype, node.data.data)
            case Tensor():
                if node.identity not in self._contents:
                    self._contents[node.identity] = _hash(node.dtype, repr(node.shape), node.read().data)
                return _hash("tensor", self._contents[node.identity], self.of(node.state, path))
            case Call(name="builtins.set" | "builtins.frozenset", arguments=(list(members),), states=[]):
                return _hash(node.name, *sorted(self.of(member, path) for member in members))
            case Call() if array := numpy_array(node):
                return _hash("array", array.dtype, repr(array.shape), array.read().data)
            case Call():
                return self._call(node, path)
        pairs = self._pairs(node, path)
        return _hash(type(node).__name__, *pairs) if pairs or not node else _NOTHING

    def _pairs(self, node: Any, path: bytes) -> list[bytes]:
        skipped = ("state", "param_groups") if is_optimiser(node) else ()
        pairs = []
        for at, (key, value) in enumerate(node.items() if isinstance(node, dict) else enumerate(node)):
            below = path + b"%d" % at
            if key not in skipped and (digest := self.at((id(node), key), value, below)):
                pairs.append(_hash(self.of(key, below), digest))
        return pairs

    def _call(self, call: Call, path: bytes) -> bytes:
        if call.name.startswith("torch.optim.") and _is_harmless(call) and is_optimiser(call):
            return _NOTHING
        if _is_ordered(call) and not _states(call):
            return self.of(call.items, path)
        parts = [self.of(call.function, path), self.of(call.arguments, path + b"a"), b"%d" % call.new]
        parts += [self.of(call.appended, path + b"l"), self.of(call.items, path + b"i")]
        if not call.attributes:
            return _hash("call", *parts, self.of(call.states, path + b"s"))
        if id(call.attributes) not in self._known:  # their order means nothing
            inner = self.enter(call.attributes, path)
            self._known[id(call.attributes)] = _hash("attributes", *sorted(self._pairs(call.attributes, inner)))
        return _hash("call", *parts, self._known[id(call.attributes)])


def _is_harmless(call: Call) -> bool:
    """A rebuilder that stayed a call is none: it has hooks, or calls something else."""
    return bool(_HARMLESS.fullmatch(call.name)) and "._rebuild_" not in call.name


def _is_ordered(node: Any) -> bool:
    return isinstance(node, Call) and node.name == "collections.OrderedDict" and not (node.arguments or node.appended)


def _states(call: Call) -> list[Any]:
    """A state dict's `_metadata` holds its layers' versions, which no other format keeps."""
    return [] if call.attributes.keys() == {"_metadata"} else call.states


def _hash(*parts: str | bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in _encoded(parts):
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()


def _encoded(parts: Iterable[str | bytes | memoryview]) -> Iterable[bytes | memoryview]:
    return (part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in parts)
