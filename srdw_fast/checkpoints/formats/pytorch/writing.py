"""Writes a graph as a new archive, in which some tensors are replaced."""

import pickle
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from srdw_fast.checkpoints.formats.pytorch.naming import Place
from srdw_fast.checkpoints.formats.pytorch.nodes import Call, Global, Storage, Tensor, itemsize

_ALIGNMENT = 64
_FIRST_MEMO = 8  # plain values, which Python pickles, use those below


def write(root: Any, protocol: int, replaced: Mapping[Place, Tensor], path: Path) -> None:
    pickler = _Pickler(replaced)
    pickler.save(root)
    members: dict[str, Any] = {"data.pkl": pickle.PROTO + bytes([protocol]) + pickler.data + pickle.STOP}
    members |= {f"data/{key}": storage.data.data for storage, key in pickler.storages.items()}
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in (members | {"byteorder": b"little", "version": b"3\n"}).items():
            info = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + 30 + len(info.filename) + 4 + 20) % _ALIGNMENT  # the zip64 field takes 20
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                member.write(data)


class _Pickler:
    """It uses only the instructions that torch's weights-only unpickler knows."""

    def __init__(self, replaced: Mapping[Place, Tensor]) -> None:
        self.data, self.storages = bytearray(), dict[Storage, str]()
        self._replaced, self._memo = replaced, dict[int, tuple[int, Any]]()

    def save(self, node: Any) -> None:
        if id(node) in self._memo:
            self.data += pickle.LONG_BINGET + struct.pack("<I", self._memo[id(node)][0])
            return
        match node:
            case Global():
                self.data += pickle.GLOBAL + f"{node.module}\n{node.attribute}\n".encode()
            case Storage():
                key = self.storages.setdefault(node, str(len(self.storages)))
                self.save(("storage", node.kind, key, "cpu", node.nbytes // itemsize(node.dtype)))
                self.data += pickle.BINPERSID
            case Tensor():
                self.save(_rebuilder(node))
            case Call():
                self.save(node.function)
                self.save(node.arguments)
                self.data += pickle.NEWOBJ if node.new else pickle.REDUCE
            case tuple():
                self._contents(node, pickle.TUPLE)
            case list() | dict():
                self.data += pickle.EMPTY_LIST if isinstance(node, list) else pickle.EMPTY_DICT
            case _:
                self.data += pickle.dumps(node, 2)[2:-1]
        index = self._memo.setdefault(id(node), (_FIRST_MEMO + len(self._memo), node))[0]
        self.data += pickle.LONG_BINPUT + struct.pack("<I", index)
        for part in (node.appended, node.items) if isinstance(node, Call) else (node,):
            if isinstance(part, list | dict) and part:
                self._contents(part, pickle.APPENDS if isinstance(part, list) else pickle.SETITEMS)
        for state in node.states if isinstance(node, Call) else ():
            self.save(state)
            self.data += pickle.BUILD

    def _contents(self, node: Any, closing: bytes) -> None:
        self.data += pickle.MARK
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(node, dict):
                self.save(key)
            self.save(self._replaced.get((id(node), key), value))
        self.data += closing


def _rebuilder(tensor: Tensor) -> Call:
    def call(name: str, *arguments: Any) -> Call:
        return Call(Global("torch._utils", f"_rebuild_{name}"), arguments)

    hooks, grad = Call(Global("collections", "OrderedDict"), ()), tensor.requires_grad
    dtype = [] if tensor.dtype == tensor.storage.dtype else [Global("torch", tensor.dtype)]
    flags = [dict.fromkeys(tensor.flags, True)] if tensor.flags else []
    view = tensor.storage, tensor.start // tensor.itemsize, tensor.shape, tensor.strides
    plain = call("tensor_v3" if dtype else "tensor_v2", *view, grad and not tensor.is_parameter, hooks, *dtype, *flags)
    if tensor.is_parameter:
        state = [tensor.state] if tensor.state else []
        return call("parameter_with_state" if state else "parameter", plain, grad, hooks, *state)
    if not tensor.state:
        return plain
    typed = Global("torch._tensor", "_rebuild_from_type_v2")
    return Call(typed, (plain.function, Global("torch", "Tensor"), plain.arguments, tensor.state))
