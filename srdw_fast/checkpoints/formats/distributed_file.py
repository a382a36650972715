"""Reads a folder that torch.distributed.checkpoint saved, through any of its files, for examining only.

Its `.metadata` is a pickle that says where each tensor's chunks lie, and each chunk is a small archive of torch.save.
"""

import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from srdw_fast.checkpoints.formats import WeightFile
from srdw_fast.checkpoints.formats.pytorch.members import entry_of, loaded, mapped, reading
from srdw_fast.checkpoints.formats.pytorch.naming import check_size
from srdw_fast.checkpoints.formats.pytorch.nodes import Tensor
from srdw_fast.checkpoints.formats.pytorch.unpickling import Unpickler
from srdw_fast.files import read_limited
from srdw_fast.ops.tensors.entry import Entry

_MAX_METADATA_BYTES = 256 << 20
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_MOST_STATE, _CHUNK_BYTES = 7, 2048  # float32 moments of 16-bit weights, and what an archive adds to each chunk

Chunk = tuple[tuple[int, ...], Tensor]  # where it starts, and its values


class DistributedFile(WeightFile):
    def __init__(self, path: Path, writable: bool = False) -> None:
        super().__init__(path, writable)
        self._index, self._files, self._taken = path.with_name(".metadata"), dict[str, np.ndarray](), 0
        with reading(path, "part of a torch.distributed checkpoint"):
            data = read_limited(self._index, _MAX_METADATA_BYTES, "a distributed checkpoint's metadata")
            metadata = Unpickler().load(io.BytesIO(data)).attributes
            described, paths = metadata["state_dict_metadata"], metadata.get("planner_data") or {}
            chunks, self.groups = defaultdict[str, list[Chunk]](list), {}
            for index, place in metadata["storage_data"].items():
                name, stored = index.attributes["fqn"], self._bytes(place.attributes)
                if "size" in described[name].attributes and not name.endswith(_MOMENTS):
                    chunks[name].append((index.attributes["offset"].arguments[0], loaded(stored)))
            for name, own in chunks.items():
                *above, last = (f"{word}" for word in paths.get(name, [name]) if isinstance(word, str | int))
                entry = _joined(last, described[name].attributes["size"].arguments[0], own)
                self.groups.setdefault(ascii(".".join(above))[1:-1], {})[last] = entry
        read = sum(entry.nbytes for own in self.groups.values() for entry in own.values())
        self.has_raw_bytes = self._taken > _MOST_STATE * read + _CHUNK_BYTES * len(metadata["storage_data"])

    @property
    def fault(self) -> str:
        return f"{self.path} is part of a distributed checkpoint, which is only read: save the state dict as one file"

    @property
    def companions(self) -> list[Path]:
        return [self._index, *(self.path.with_name(name) for name in self._files if name != self.path.name)]

    def _bytes(self, place: dict[str, Any]) -> np.ndarray:
        name, start, length = place["relative_path"], place["offset"], place["length"]
        if name not in self._files:
            if "/" in name or not self.path.with_name(name).is_file():
                raise ValueError(f"its file {name[:100]!r} is missing, or is not beside it")
            self._files[name] = mapped(self.path.with_name(name))
        if not 0 <= start <= start + length <= len(self._files[name]):
            raise ValueError(f"its file {name!r} is cut off")
        self._taken += length
        check_size(self._taken, sum(map(len, self._files.values())))
        return self._files[name][start : start + length]


def _joined(name: str, shape: tuple[int, ...], chunks: list[Chunk]) -> Entry:
    """A tensor in one chunk stays where it is mapped. Others are put together in memory."""
    entries = [entry_of(name, tensor) for _, tensor in chunks]
    first = entries[0]
    if len(entries) == 1 and first.shape == shape:
        return first
    if min(shape) < 0 or math.prod(shape) != sum(entry.count for entry in entries if entry.dtype == first.dtype):
        raise ValueError(f"the chunks of {name!r} do not make up the tensor")
    whole = np.zeros(shape, f"V{first.itemsize}")
    for (corner, _), entry in zip(chunks, entries, strict=True):
        region = tuple(slice(start, start + side) for start, side in zip(corner, entry.shape, strict=True))
        whole[region] = entry.memory.view(whole.dtype).reshape(entry.shape)
    return Entry.of_array(name, first.dtype, whole.shape, first.itemsize, whole.reshape(-1).view(np.uint8))
