"""Archives that are only read, and may lie inside another file: their members, and the tensors that they hold."""

import io
import mmap
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from srdw_fast.checkpoints.formats.pytorch.nodes import Global, Storage, Tensor
from srdw_fast.checkpoints.formats.pytorch.tensors import rebuilt
from srdw_fast.checkpoints.formats.pytorch.unpickling import Unpickler
from srdw_fast.errors import InputError, first_line
from srdw_fast.ops.tensors.entry import Entry

_MAX_DIRECTORY_BYTES = 64 << 20


class _Window(io.RawIOBase):
    """Mapped bytes as a file."""

    def __init__(self, data: np.ndarray) -> None:
        self._data, self._at = data, 0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, len(self._data))[whence] + offset, 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        piece = self._data[self._at : None if size < 0 else self._at + size]
        if len(piece) > _MAX_DIRECTORY_BYTES:
            raise ValueError(f"its list of members takes more than {_MAX_DIRECTORY_BYTES:,} bytes")
        self._at += len(piece)
        return piece.tobytes()


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # damaged pickles, archives and JSON can lead to anything
        raise InputError(f"{path} is not a readable {kind}: {first_line(error)}") from None


def mapped(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def members_of(data: np.ndarray) -> dict[str, np.ndarray]:
    """The bytes of each, as they are stored, by its name inside the archive's one folder."""
    members, total = {}, 0
    for info in zipfile.ZipFile(_Window(data)).infolist():
        name = info.orig_filename.partition("/")[2] or info.orig_filename
        start = info.header_offset + 30 + sum(struct.unpack_from("<HH", data.data, info.header_offset + 26))
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its member {name[:100]!r} is compressed")
        if name in members or start + info.file_size > len(data) or (total := total + info.file_size) > len(data):
            raise ValueError("it is cut off, or its members overlap")
        members[name] = data[start : start + info.file_size]
    if "byteorder" in members and members["byteorder"][:7].tobytes() != b"little":
        raise ValueError("it was saved on a big-endian machine")
    return members


def loaded(data: np.ndarray) -> Any:
    """What torch.save wrote, with inert stand-ins."""
    members, pickle = members_of(data), Unpickler()
    root = pickle.load(io.BytesIO(members["data.pkl"].data))
    for key, storage in pickle.storages.items():
        if len(own := members[f"data/{key}"]) != storage.nbytes:
            raise ValueError(f"its storage {key!r} has the wrong size")
        storage.data = own
    return root


def strided(data: np.ndarray, dtype: str, offset: int, shape: list[int], strides: list[int]) -> Tensor:
    described = Storage.holding(data), offset, shape, strides, False, None, Global("torch", dtype)
    tensor = rebuilt("torch._utils._rebuild_tensor_v3", described)
    assert tensor
    return tensor


def entry_of(name: str, tensor: Tensor) -> Entry:
    if not name.isprintable() or tensor.nbytes > len(tensor.storage.data):
        raise ValueError(f"the tensor {name[:100]!r} has a name that is not printable, or is an expanded view")
    return Entry.of_array(name, tensor.dtype, tensor.shape, tensor.itemsize, tensor.read())
