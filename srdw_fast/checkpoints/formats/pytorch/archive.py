"""The two containers of torch.save: a zip archive, and the older run of pickles followed by storages."""

import io
import mmap
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS
from srdw_fast.checkpoints.formats.pytorch.nodes import Call, Storage, itemsize
from srdw_fast.checkpoints.formats.pytorch.unpickling import Unpickler

MAX_DIRECTORY_BYTES = 64 << 20
_MAX_EXPANSION, _ALLOWANCE = 4, 64 << 20
_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_RECORDS = {"byteorder", "version", ".format_version", ".storage_alignment", ".data/serialization_id", ".data/version"}
_RECORD_BYTES = 64
_HEADER_BYTES = 256  # what a member's two headers, padding and descriptor may take, but for its name
_CUT_OFF = "it is cut off or damaged: download or copy it again"
_BIG_ENDIAN = "it was saved on a big-endian machine: load it with torch, and save it again"


class Archive:
    """Loads the graph as `root`, and maps its storages. What torch could read in another way is refused."""

    def __init__(self, path: Path, writable: bool) -> None:
        self.pickle = Unpickler()
        self.extras: dict[str, np.ndarray] = {}  # members that are neither the pickle nor its storages
        self.slack = 0  # bytes that belong to nothing
        self.compressed = False  # whether some storage is, and so cannot be edited
        self.frozen = False  # whether it is TorchScript with weights among its constants, which have no names
        self._checksums: dict[Storage, list[int]] = {}  # where each storage's CRC stands
        self._known: dict[Storage, int] = {}
        with path.open("r+b" if writable else "rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
            self._data = np.frombuffer(self._map, np.uint8)
            self.room = _MAX_EXPANSION * len(self._data) + _ALLOWANCE  # for inflated members, and for views
            try:
                self.root = self._zip(zipfile.ZipFile(file)) if self._is_zip() else self._legacy()
            except (zipfile.BadZipFile, struct.error, zlib.error):
                raise ValueError(_CUT_OFF) from None

    def watch(self, storages: Iterable[Storage]) -> None:
        """Call it before these are edited."""
        self._known = {storage: zlib.crc32(storage.data.data) for storage in storages if storage in self._checksums}

    def mend(self) -> None:
        """Each CRC changes by as much as the true one has, so that even a false one is restored."""
        for storage, before in self._known.items():
            self._known[storage] = now = zlib.crc32(storage.data.data)
            for at in self._checksums[storage]:
                self._data[at : at + 4].view("<u4")[0] ^= before ^ now

    def _is_zip(self) -> bool:
        """Also checks that the records at its end agree, since zip readers differ in which they trust."""
        if self._map[:4] != b"PK\x03\x04":
            return False
        end = self._map.rfind(b"PK\x05\x06", max(len(self._map) - 65_557, 0))
        if end < 0:
            raise ValueError(_CUT_OFF)
        self._members, size, start = struct.unpack_from("<HII", self._map, end + 10)
        if self._map[end - 20 : end - 16] == b"PK\x06\x07":
            (stated,), end = struct.unpack_from("<Q", self._map, end - 12), end - 76
            if stated != end or self._map[end : end + 4] != b"PK\x06\x06":
                raise ValueError(_CUT_OFF)
            self._members, size, start = struct.unpack_from("<QQQ", self._map, end + 32)
        if start + size != end:
            raise ValueError(_CUT_OFF)
        if size > MAX_DIRECTORY_BYTES:
            raise ValueError(f"its list of members takes more than {MAX_DIRECTORY_BYTES:,} bytes")
        return True

    def _zip(self, archive: zipfile.ZipFile) -> Any:
        members, listed, spans = {}, archive.start_dir, []
        infos = archive.infolist()
        if len({info.orig_filename.lower() for info in infos}) != self._members or len(infos) != self._members:
            raise ValueError("its archive has a name twice, or miscounts its members")  # torch ignores their case
        if sum(info.file_size for info in infos) > self.room:
            raise ValueError(f"it is a compressed archive of more than {self.room:,} bytes: unpack it")
        folder = infos[0].orig_filename.partition("/")[0] + "/"
        self.slack = len(self._data)
        for info in infos:
            signature, flags, *lengths = struct.unpack_from("<4s2xH18xHH", self._map, info.header_offset)
            start = info.header_offset + 30 + sum(lengths)
            stop = start + info.compress_size
            if signature != b"PK\x03\x04" or stop > archive.start_dir or info.flag_bits & 1:
                raise ValueError(_CUT_OFF)
            described = stop + 4 * (self._map[stop : stop + 4] == b"PK\x07\x08")
            checksums = [listed + 16, described if flags & 8 else info.header_offset + 14]
            spans.append((info.header_offset, described + 4 if flags & 8 else stop))
            listed += 46 + sum(struct.unpack_from("<HHH", self._map, listed + 28))
            self.slack -= info.compress_size + _HEADER_BYTES + 2 * len(info.orig_filename)
            name = info.orig_filename
            members[name.removeprefix(folder) if name.startswith(folder) else f"/{name}"] = info, start, checksums
        spans.sort()
        if any(stop > start for (_, stop), (start, _) in zip(spans, [*spans[1:], (archive.start_dir, 0)], strict=True)):
            raise ValueError("the members of its archive overlap")
        if "data.pkl" not in members:
            raise ValueError("it is a zip archive that torch.save did not write: unpack it")
        if "byteorder" in members and self._member(*members["byteorder"][:2]).tobytes() != b"little":
            raise ValueError(_BIG_ENDIAN)
        root = self.pickle.load(io.BytesIO(self._member(*members.pop("data.pkl")[:2]).data))
        storages = {f"data/{key}": storage for key, storage in self.pickle.storages.items()}
        if "constants.pkl" in members and isinstance(root, Call) and root.name.startswith("__torch__."):
            frozen = Unpickler()  # freezing a TorchScript module turns its weights into constants
            constants = frozen.load(io.BytesIO(self._member(*members["constants.pkl"][:2]).data))
            if frozen.storages:
                root.states = [{"CONSTANTS": constants} | (root.attributes or {"state": root.states})]
            storages |= {f"constants/{key}": storage for key, storage in frozen.storages.items()}
            self.frozen = any(storage.nbytes >= SMALLEST_WEIGHTS for storage in frozen.storages.values())
        for key, storage in storages.items():
            if key not in members or members[key][0].file_size != storage.nbytes:
                raise ValueError(f"its storage {key.partition('/')[2]!r} is missing, or has the wrong size")
            info, start, self._checksums[storage] = members.pop(key)
            storage.data = self._member(info, start)
            self.compressed |= info.compress_type != zipfile.ZIP_STORED
        for name, (info, start, _) in members.items():
            if info.file_size > (_RECORD_BYTES if name in _RECORDS else 0):
                self.extras[name] = self._member(info, start)
        return root

    def _member(self, info: zipfile.ZipInfo, start: int) -> np.ndarray:
        data = self._data[start : start + info.compress_size]
        if info.compress_type == zipfile.ZIP_DEFLATED:
            data = np.frombuffer(zlib.decompressobj(-15).decompress(data.data, info.file_size + 1), np.uint8)
        elif info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed in a way that torch cannot read: unpack it")
        if len(data) != info.file_size:
            raise ValueError(_CUT_OFF)
        return data

    def _legacy(self) -> Any:
        with suppress(tarfile.HeaderError):
            tarfile.TarInfo.frombuf(self._map[:512], "utf-8", "surrogateescape")
            raise ValueError("it is also a tar archive, which torch would read instead")
        if self.pickle.load(self._map) != _LEGACY_MAGIC or self.pickle.load(self._map) != _LEGACY_VERSION:
            raise ValueError("it is a pickle that torch.save did not write")
        if self.pickle.load(self._map).get("little_endian") is False:
            raise ValueError(_BIG_ENDIAN)
        root, keys, at = self.pickle.load(self._map), self.pickle.load(self._map), self._map.tell()
        waiting = dict(self.pickle.storages)
        for key in keys:
            if not isinstance(key, str) or key not in waiting:
                raise ValueError("it lists a storage twice, or one that it does not use")
            storage, (count,) = waiting.pop(key), struct.unpack_from("<q", self._map, at)
            storage.data, at = self._data[at + 8 : at + 8 + storage.nbytes], at + 8 + storage.nbytes
            if not count * itemsize(storage.dtype) == storage.nbytes == len(storage.data):
                raise ValueError(_CUT_OFF)
        if waiting:
            raise ValueError(f"its storage {min(waiting)!r} is missing")
        self.slack = len(self._data) - at
        return root
