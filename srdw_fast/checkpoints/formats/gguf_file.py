"""Maps a GGUF file, or all files of a split one. A quantised tensor is a matrix of bytes, whose packing says more."""

import hashlib
import mmap
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from srdw_fast.checkpoints.formats import WeightFile
from srdw_fast.checkpoints.formats.gguf_header import CUT_OFF, Described, Header
from srdw_fast.checkpoints.quantised.gguf import can_read
from srdw_fast.errors import InputError, UnknownFormatError, first_line
from srdw_fast.files import head
from srdw_fast.ops.dequantising import BLOCK_TYPES
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.staging import copy_to_disk

MAX_SPLITS = 1024
_PLAIN = {0: ("float32", 4), 1: ("float16", 2), 28: ("float64", 8), 30: ("bfloat16", 2)}
_PLAIN |= {24 + at: (f"int{8 << at}", 1 << at) for at in range(4)}
_SPLIT = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.gguf)", re.IGNORECASE | re.DOTALL)
# The architectures whose queries and keys llama.cpp's converter interleaves.
_INTERLEAVED = {"llama", "arcee", "baichuan", "deci", "deepseek", "granite", "granitemoe", "internlm2", "minicpm"}
_INTERLEAVED |= {"mistral3", "olmo", "smollm3", "xverse"}


class GgufFile(WeightFile):
    def __init__(self, path: Path, writable: bool = False) -> None:
        super().__init__(path, writable)
        paths = _splits(path)
        self._files = {own: _mapped(own, writable and own == path) for own in paths if own.is_file()}
        self.unread += [own.name for own in paths if own not in self._files]
        self._values = next(iter(self._files.values()))[1].values
        stated = self._values.get("split.count")
        if type(stated) is int and stated > len(paths):
            self.unread.append(f"the rest of the {stated} files that {path.name} is one of")
        tensors: dict[str, Entry] = {}
        for own, (data, header) in self._files.items():
            try:
                entries = self._entries(data, header)
                if not tensors.keys().isdisjoint(entries):
                    raise ValueError("it repeats a tensor of an earlier file")
            except ValueError as error:
                raise InputError(f"{own} is not a readable GGUF file: {error}") from None
            tensors |= entries
        self.groups = {"": tensors}
        kinds = {entry.packing["gguf"] for entry in tensors.values() if entry.packing}
        if names := sorted(kind.name for kind in kinds if kind and not can_read(kind)):
            self.notes.append(f"reading {', '.join(names)} needs the optional package gguf: pip install -U gguf")

    @property
    def fault(self) -> str | None:
        if len(self._files) > 1 or self.unread:
            return f"{self.path} is part of a split GGUF, which is only read: join it with `llama-gguf-split --merge`"
        return None

    @property
    def companions(self) -> list[Path]:
        return [path for path in self._files if path != self.path]

    def text(self) -> bytes:
        texts = (item for _, header in self._files.values() for item in header.values.items())
        return "\n".join(f'"{name}": "{value}"' for name, value in texts if isinstance(value, str)).encode()

    def settings(self) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for number, (data, header) in enumerate(self._files.values()):
            suffix = f"@{number + 1}" if number else ""
            found |= {f"{name}{suffix}": hashlib.sha256(data[at].data).digest() for name, at in header.places.items()}
            layouts = repr([(tensor.name, tensor.shape, tensor.type) for tensor in header.tensors])
            found[f"(tensor types){suffix}"] = hashlib.sha256(layouts.encode()).digest()
            found[f"(header and padding){suffix}"] = self._rest(data, header)
        return found

    def save(self, path: Path) -> None:
        if self.fault:
            raise InputError(self.fault)
        if not (path.exists() and path.samefile(self.path)):
            copy_to_disk(self.path, path)

    def _rest(self, data: np.ndarray, header: Header) -> bytes:
        """The digest of every byte that is neither a setting's value nor a tensor's."""
        starts = ((header.data_start + tensor.start, self.groups[""][tensor.name].nbytes) for tensor in header.tensors)
        taken = sorted([*((at.start, at.stop) for at in header.places.values()), *((at, at + n) for at, n in starts)])
        digest = hashlib.sha256()
        for (_, start), (stop, _) in pairwise([(0, 0), *taken, (len(data), 0)]):
            digest.update(data[start:stop].data)
        return digest.digest()

    def _entries(self, data: np.ndarray, header: Header) -> dict[str, Entry]:
        data, entries = data[header.data_start :], {}
        tensors = sorted(header.tensors, key=lambda tensor: (tensor.start, tensor.count))
        starts = [*(tensor.start for tensor in tensors), len(data)]
        for tensor, (start, stop) in zip(tensors, pairwise(starts), strict=True):
            (dtype, itemsize), shape = _PLAIN.get(tensor.type, ("uint8", 1)), tensor.shape
            if kind := BLOCK_TYPES.get(tensor.type):
                if shape[-1] % kind.weights:
                    raise ValueError(f"the rows of {tensor.name!r} are no whole blocks")
                shape = (*shape[:-1], shape[-1] // kind.weights * kind.size)
            elif tensor.type not in _PLAIN:
                shape = (max(min(stop, len(data)) - start, 0), 1)
                if (note := f"GGUF's type {tensor.type} cannot be read") not in self.notes[:64]:
                    self.notes.append(note)
            entry = Entry.of_array(tensor.name, dtype, shape, itemsize, data[start:stop])
            if entry.nbytes > len(entry.memory):
                raise ValueError(CUT_OFF if start + entry.nbytes > len(data) else "its tensors overlap")
            entry.memory, entries[tensor.name] = entry.memory[: entry.nbytes], entry
            architecture, heads = self._arrangement(tensor)
            entry.packing = {"gguf": kind, "shape": tensor.shape, "architecture": architecture, "heads": heads}
        return entries

    def _arrangement(self, tensor: Described) -> tuple[object, int]:
        """The architecture, and into how many heads the tensor's rows were interleaved, if they were."""
        architecture, heads = self._values.get("general.architecture"), None
        if architecture in _INTERLEAVED and tensor.name.endswith((".attn_q.weight", ".attn_k.weight")):
            heads = self._values.get(f"{architecture}.attention.head_count")
            if tensor.name.endswith("k.weight"):
                heads = self._values.get(f"{architecture}.attention.head_count_kv", heads)
        return architecture, heads if type(heads) is int and heads > 0 else 0


def _splits(path: Path) -> list[Path]:
    found = _SPLIT.fullmatch(path.name)
    if not found or not 1 <= int(found[2]) <= int(found[4]) <= MAX_SPLITS:
        return [path]
    return [path.with_name(f"{found[1]}{number + 1:05}{found[3]}") for number in range(int(found[4]))]


def _mapped(path: Path, writable: bool) -> tuple[np.ndarray, Header]:
    try:
        if not head(path).startswith(b"GGUF"):
            raise ValueError("it does not start as one")
        with path.open("r+b" if writable else "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
        return np.frombuffer(mapped, np.uint8), Header(mapped)
    except NotImplementedError as error:
        raise UnknownFormatError(f"{path} is {error}, which cannot be read: convert it to safetensors") from None
    except ValueError as error:
        raise InputError(f"{path} is not a readable GGUF file: {first_line(error)}") from None
