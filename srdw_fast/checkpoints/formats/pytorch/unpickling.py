"""Follows a pickle's instructions with inert stand-ins, in bounded time and memory.

`pickle.Unpickler` cannot be bounded: it sizes its memo by any index that it is given, and hashes keys of any depth.
"""

import pickletools
from array import array
from typing import Any

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS
from srdw_fast.checkpoints.formats.pytorch.nodes import STORAGE_DTYPES, Call, Global, Storage, itemsize
from srdw_fast.checkpoints.formats.pytorch.tensors import rebuilt

MAX_STEPS = 6_000_000
MAX_OBJECTS = 1_000_000
_MAX_KEY_PARTS = _MAX_COLLISIONS = 64
_BYTES_IN_A_STEP = 32
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}
_SET, _FROZENSET = Global("builtins", "set"), Global("builtins", "frozenset")


class Unpickler:
    """It keeps all that the pickles that it loads would import, call and hold, whether or not they return it."""

    def __init__(self) -> None:
        self.protocol = 2
        self.globals: dict[tuple[str, str], Global] = {}
        self.calls: list[Call] = []
        self.storages: dict[str, Storage] = {}
        self.blobs: list[bytes] = []
        self.texts: list[str] = []  # the long ones
        self.floats = array("d")
        self._views: dict[str, Storage] = {}
        self._encoded: dict[int, tuple[str, bytes]] = {}
        self._hashes: dict[int, set[Any]] = {}
        self._steps = self._objects = 0

    def load(self, stream: Any) -> Any:
        """Raises whatever a damaged pickle leads to."""
        stack: list[Any] = []
        below: list[list[Any]] = []
        memo: dict[int, Any] = {}
        frame_end = 0
        argument: Any
        for opcode, argument, position in pickletools.genops(stream):
            self._spend(1)
            name = opcode.name
            if (position or 0) < frame_end < stream.tell():  # Python's two unpicklers would read it differently
                raise ValueError("an instruction crosses the end of a frame")
            if name in _VALUES:
                stack.append(argument)
                if isinstance(argument, str) and len(argument) >= SMALLEST_WEIGHTS:
                    self.texts.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                if not 0 <= (index := len(memo) if argument is None else argument) < 1 << 32:
                    raise ValueError("a memo index is out of range")
                memo[index] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif name == "MARK":
                self._count_object()
                below.append(stack)
                stack = []
            elif name == "FRAME":
                if (position or 0) < frame_end:
                    raise ValueError("a frame starts inside another")
                frame_end = stream.tell() + argument
            elif pickletools.markobject in opcode.stack_before or (name == "POP" and not stack):
                marked, stack = stack, below.pop()
                self._take_marked(name, argument, marked, stack)
            elif name != "STOP":
                self._take(name, argument, stack)
        return stack.pop()

    def _take(self, name: str, argument: Any, stack: list[Any]) -> None:
        match name:
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[name])
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(int(name[-1]))][::-1]))
            case "REDUCE" | "NEWOBJ":
                arguments = stack.pop()
                stack.append(self._call(stack.pop(), arguments, name == "NEWOBJ"))
            case "BINPERSID":
                stack.append(self._persistent(stack.pop()))
            case "FLOAT" | "BINFLOAT":
                stack.append(argument)
                self.floats.append(argument)
            case "EMPTY_LIST" | "EMPTY_DICT":
                self._count_object()
                stack.append([] if name == "EMPTY_LIST" else {})
            case "EMPTY_SET":
                stack.append(self._call(_SET, ([],)))
            case "APPEND" | "SETITEM":
                self._take_marked(f"{name}S", None, [stack.pop() for _ in range(1 + (name == "SETITEM"))][::-1], stack)
            case "BUILD":
                state = stack.pop()
                _made(stack[-1]).states.append(state)
            case "GLOBAL":
                stack.append(self._global(*argument.split(" ")))
            case "STACK_GLOBAL":
                attribute = stack.pop()
                stack.append(self._global(stack.pop(), attribute))
            case "NEWOBJ_EX":
                keywords, arguments = stack.pop(), stack.pop()
                stack.append(self._call(self._global("copyreg", "__newobj_ex__"), (stack.pop(), arguments, keywords)))
            case "BINBYTES" | "SHORT_BINBYTES" | "BINBYTES8" | "BYTEARRAY8":
                stack.append(self._blob(bytes(argument)))
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":  # Python 2's, which torch takes for UTF-8
                stack.append(argument.encode("latin-1").decode(errors="surrogateescape"))
            case "PROTO":
                self.protocol = max(self.protocol, argument)
            case "DUP":
                stack.append(stack[-1])
            case "POP":
                stack.pop()
            case _:
                raise ValueError(f"it has the instruction {name}, which torch.save never writes")

    def _take_marked(self, name: str, argument: Any, marked: list[Any], stack: list[Any]) -> None:
        match name:
            case "TUPLE" | "LIST":
                stack.append(tuple(marked) if name == "TUPLE" else marked)
            case "APPENDS":
                (stack[-1] if isinstance(stack[-1], list) else _made(stack[-1]).appended).extend(marked)
            case "SETITEMS" | "DICT":
                if name == "DICT":
                    stack.append({})
                items = stack[-1] if isinstance(stack[-1], dict) else _made(stack[-1]).items
                items.update(zip(map(self._key, marked[::2]), marked[1::2], strict=True))
            case "ADDITEMS" if _made(stack[-1]).function is _SET:
                stack[-1].arguments[0].extend(marked)
            case "FROZENSET":
                stack.append(self._call(_FROZENSET, (marked,)))
            case "INST":
                stack.append(self._call(self._global(*argument.split(" ")), tuple(marked)))
            case "OBJ":
                stack.append(self._call(marked[0], tuple(marked[1:])))
            case "POP" | "POP_MARK":
                pass
            case _:
                raise ValueError(f"it misuses the instruction {name}")

    def _global(self, module: str, attribute: str) -> Global:
        if not (isinstance(module, str) and isinstance(attribute, str)) or len(module) + len(attribute) > 1000:
            raise ValueError("it names a class by something other than a short text")
        self._count_object()
        return self.globals.setdefault((module, attribute), Global(module, attribute))

    def _call(self, function: Any, arguments: Any, new: bool = False) -> Any:
        if not isinstance(function, Global | Call) or not isinstance(arguments, tuple):
            raise ValueError("it calls what cannot be called")
        self._count_object()
        call = Call(function, arguments, new)
        if not new and call.name.startswith("torch.") and len(arguments) < 10:
            if tensor := rebuilt(call.name, arguments):
                self._spend(len(tensor.shape))
                return tensor
        elif not new:
            match call.name, arguments:
                case "_codecs.encode", (str(text), "latin1"):
                    if id(text) not in self._encoded:
                        self._encoded[id(text)] = text, self._blob(text.encode("latin-1"))
                    return self._encoded[id(text)][1]
                case "builtins.bytes", ():
                    return b""
                case "collections.OrderedDict", (list(pairs),):  # as Python 2 wrote it
                    call.arguments, call.items = (), {self._key(key): value for key, value in pairs}
        self.calls.append(call)
        return call

    def _persistent(self, reference: Any) -> Any:
        match reference:
            case ("module", Global() as kind, _, _):
                return kind
            case ("storage", Global() as kind, str(key), _, int(count), *view) if 0 <= count < 1 << 60:
                if kind.attribute.removesuffix("Storage") not in STORAGE_DTYPES or len(key) > 1000:
                    raise ValueError(f"it has a storage of the unknown kind {kind.name!r}")
                self._count_object()
                storage = Storage(kind, 0)
                storage.nbytes = count * (size := itemsize(storage.dtype))
                storage = self.storages.setdefault(key, storage)  # as in torch, its first description holds
                match view:
                    case [] | [None]:
                        return storage if storage.nbytes else Storage(kind, 0)
                    case [(str(own), int(start), int(n))] if 0 <= start <= start + n <= storage.nbytes // size:
                        return self._views.setdefault(own, Storage(kind, n * size, within=(storage, start * size)))
        raise ValueError("it refers to something outside itself that is no storage")

    def _key(self, key: Any) -> Any:
        """Refuses a key that would take long to hash or to compare."""
        parts = [key]
        for part in parts:
            if isinstance(part, tuple):
                parts += part[: _MAX_KEY_PARTS + 1]
            size = len(part) if isinstance(part, str | bytes) else part.bit_length() if isinstance(part, int) else 0
            self._spend(1 + size // _BYTES_IN_A_STEP)
            if len(parts) > _MAX_KEY_PARTS:
                raise ValueError(f"a dictionary's key has more than {_MAX_KEY_PARTS} parts")
        if isinstance(key, tuple) or (isinstance(key, int) and key.bit_length() > 60):
            self._count_object()
            (alike := self._hashes.setdefault(hash(key), set())).add(key)
            if len(alike) > _MAX_COLLISIONS:
                raise ValueError("its keys were chosen to collide")
        return key

    def _blob(self, data: bytes) -> bytes:
        self.blobs.append(data)
        return data

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise ValueError(f"it takes more than {MAX_STEPS:,} steps to load")

    def _count_object(self) -> None:
        self._objects += 1
        if self._objects > MAX_OBJECTS:
            raise ValueError(f"it makes more than {MAX_OBJECTS:,} objects")


def _made(node: Any) -> Call:
    if not isinstance(node, Call):
        raise ValueError("it alters a tensor, a class or a plain value while loading")
    return node
