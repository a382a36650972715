"""Reads the weights of a program that torch.export saved, for examining only. Nothing of the program is run."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS, WeightFile
from srdw_fast.checkpoints.formats.pytorch.members import entry_of, loaded, mapped, members_of, reading, strided
from srdw_fast.checkpoints.formats.pytorch.naming import check_size, mapping
from srdw_fast.checkpoints.formats.pytorch.nodes import Tensor, total_bytes
from srdw_fast.ops.tensors.entry import Entry

_MAX_CONFIG_BYTES = 100_000_000
_CONFIG = re.compile(r"(data/weights/)(.+)_weights_config\.json")
_STATE_DICT = re.compile(r"data/weights/(.+)\.pt|serialized_state_dict\.(?:pt|json)")  # before torch 2.9
_DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1))
_DTYPES |= {10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 34: "uint32", 35: "uint64"}
_DTYPES |= {29 + at: f"float8_{own}" for at, own in enumerate(("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"))}


class ExportedFile(WeightFile):
    is_program = True

    def __init__(self, path: Path, writable: bool = False) -> None:
        super().__init__(path, writable)
        with reading(path, "torch.export archive"):
            self._members, self._used = members_of(data := mapped(path)), set[str]()
            programs = {name: dict(tensors) for name, tensors in self._programs()}
            check_size(total_bytes(tensor for own in programs.values() for tensor in own.values()), 4 * len(data))
            self.groups = {name: _entries(tensors) for name, tensors in programs.items()} or {"": {}}
        rest = (own for name, own in self._members.items() if name not in self._used and not name.endswith(".json"))
        read = sum(len(self._members[name]) for name in self._used)
        self.has_raw_bytes = sum(map(len, rest)) > max(read, SMALLEST_WEIGHTS)  # compiled code holds its own weights

    @property
    def fault(self) -> str:
        return f"{self.path} is an exported program, which is only read: mark or restore the weights, then export them"

    def settings(self) -> dict[str, bytes]:
        digest = hashlib.sha256()
        for name in sorted(self._members.keys() - self._used):
            digest.update(repr((name, len(self._members[name]))).encode())
            digest.update(self._members[name].data)
        return {"(program)": digest.digest()}

    def _programs(self) -> Iterator[tuple[str, Iterator[tuple[str, Tensor]]]]:
        for name, data in self._members.items():
            if found := _CONFIG.fullmatch(name):
                yield found[2], self._listed(found[1], data)
            elif found := _STATE_DICT.fullmatch(name):
                self._used.add(name)
                items = mapping(loaded(data)).items()
                yield found[1] or "", ((f"{own}", value) for own, value in items if isinstance(value, Tensor))

    def _listed(self, folder: str, config: np.ndarray) -> Iterator[tuple[str, Tensor]]:
        if len(config) > _MAX_CONFIG_BYTES:
            raise ValueError(f"its list of weights takes more than {_MAX_CONFIG_BYTES:,} bytes")
        made: dict[str, Tensor] = {}
        for name, fields in json.loads(config.tobytes())["config"].items():
            member, meta = folder + fields["path_name"], fields["tensor_meta"]
            if fields["use_pickle"]:  # a tensor of a subclass
                self.unread += [] if self.unread else [f"{self.path.name}:{name[:100]!r}"]
                continue
            shape, strides = ([side["as_int"] for side in meta[own]] for own in ("sizes", "strides"))
            layout = _DTYPES[meta["dtype"]], meta["storage_offset"]["as_int"], shape, strides
            self._used.add(member)
            yield name, made.setdefault(repr((member, layout)), strided(self._members[member], *layout))


def _entries(tensors: dict[str, Tensor]) -> dict[str, Entry]:
    """Tied tensors share an entry."""
    made = {tensor.identity: (name, tensor) for name, tensor in tensors.items()}
    entries = {identity: entry_of(*named) for identity, named in made.items()}
    return {name: entries[tensor.identity] for name, tensor in tensors.items() if name.isprintable()}
