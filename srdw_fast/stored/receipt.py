"""The receipt: a header, an encrypted map, and a checksum by which damage is told from a wrong key."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.entry import matrix_shape
from srdw_fast.stored import packing
from srdw_fast.stored.directory import SCALES_VERSION, Directory
from srdw_fast.stored.low_rank import PROJECTION, Projection
from srdw_fast.stored.magic import RECEIPT_MAGIC
from srdw_fast.stored.record import WEIGHT
from srdw_fast.stored.schema import COUNT, Fields, fits, insist
from srdw_fast.stored.sketch import PATCH, Known, anchors

VERSION = 1
MAX_BYTES = packing.MAX_BYTES + (1 << 20)
_HEAD = struct.Struct("<8sB?8s")  # magic, version, whether restoring needs it, key id
_CHECKSUM = 16
_RECEIPT = Fields(
    {
        "directory": bytes,
        "record": bytes,
        "attachments": {str: bytes},
        "sketches": [(str, COUNT, WEIGHT, (COUNT, COUNT), bytes)],
        "unmarked": bytes,
    },
    {"part": str, "parts": {str: bytes}, "projections": [PROJECTION]},
)


def fields_of(
    directory: Directory, record: bytes, attachments: dict[str, bytes], matrices: Sequence[Known], unmarked: np.ndarray
) -> dict[str, Any]:
    """`unmarked` is the original's own reading, of which the signs are kept."""
    return {
        "directory": directory.to_bytes(),
        "record": record,
        "attachments": attachments,
        "sketches": [known.to_row() for known in matrices],
        "unmarked": np.packbits(unmarked < 0).tobytes(),
    }


def with_projections(fields: dict[str, Any], projections: Sequence[Projection]) -> dict[str, Any]:
    return fields | {"projections": [one.to_row() for one in projections]} if projections else fields


def projections_of(fields: dict[str, Any]) -> tuple[Projection, ...]:
    return tuple(map(Projection.from_row, fields.get("projections", ())))


def with_parts(fields: dict[str, Any], name: str, others: Mapping[str, bytes]) -> dict[str, Any]:
    """The first part's fields, with its name and the other parts' whole receipts."""
    return fields | {"part": name, "parts": others}


def parts_of(fields: dict[str, Any]) -> tuple[str, dict[str, bytes]]:
    return fields.get("part", ""), fields.get("parts", {})


def matrices_of(fields: dict[str, Any], directory: Directory) -> list[Known]:
    shapes = {item.names[0]: matrix_shape(item.layout.shape) for item in directory.listings if item.layout.grid}
    if directory.version >= SCALES_VERSION:  # packed matrices have other names and shapes than their tensors
        shapes = {name: (height, width) for name, _, _, (height, width), _ in fields["sketches"] if height and width}
        weights = sum(height * width for *_, (height, width), _ in fields["sketches"])
        insist(
            weights <= 32 * sum(item.layout.count for item in directory.listings), "the receipt's sketch of a matrix"
        )
    for name, _, _, (height, width), signs in fields["sketches"]:
        length = len(anchors((height, width))) * PATCH[0] * PATCH[1]
        insist(shapes.get(name) == (height, width) and 8 * len(signs) == length, "the receipt's sketch of a matrix")
    return list(map(Known.from_row, fields["sketches"]))


def unmarked_signs(fields: dict[str, Any]) -> np.ndarray:
    return 1 - 2 * np.unpackbits(np.frombuffer(fields["unmarked"], np.uint8)).astype(np.int64)


def to_bytes(key: Key, fields: dict[str, Any], required: bool) -> bytes:
    body = _HEAD.pack(RECEIPT_MAGIC, VERSION, required, key.id) + key.encrypt("receipt", packing.pack(fields))
    return body + _checksum(body)


def check(data: bytes) -> None:
    """All that can be checked without the key. The functions below take bytes that have passed it."""
    if not data.startswith(RECEIPT_MAGIC):
        raise InputError("not a receipt")
    body, checksum = data[:-_CHECKSUM], data[-_CHECKSUM:]
    if len(body) < _HEAD.size or _checksum(body) != checksum:
        raise InputError("a damaged or cut-off receipt: its checksum does not match")
    if (version := _HEAD.unpack_from(body)[1]) != VERSION:
        raise InputError(f"a receipt of format version {version}: upgrade srdw_fast to read it")


def is_required(data: bytes) -> bool:
    return _HEAD.unpack_from(data)[2]


def from_bytes(key: Key, data: bytes) -> dict[str, Any]:
    if (owner := _HEAD.unpack_from(data)[3]) != key.id:
        raise InputError(f"the receipt was made with key {owner.hex()}, not with this key, {key.id.hex()}")
    plain = key.decrypt("receipt", data[_HEAD.size : -_CHECKSUM])
    if plain is None:
        raise InputError("the receipt was altered: it fails authentication")
    fields = packing.unpack(plain)
    insist(fits(fields, _RECEIPT) and 8 * len(fields["unmarked"]) == BINS, "the receipt")
    return fields


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM]
