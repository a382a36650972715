"""SRDW's key samples, as an attachment of the receipt: a header, and a PNG file for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack

VERSION = 1
ATTACHMENT = "srdw key samples"
MAX_KEY_SAMPLES = 1000


class Header(NamedTuple):
    classes: int
    channels: int
    height: int
    width: int
    mean: Sequence[float]
    std: Sequence[float]


def to_bytes(header: Header, pictures: list[bytes] | bytes) -> bytes:
    """With the PNG files, it is the attachment. With the raw pixels, it is what the labels are drawn from."""
    *sizes, _, _ = header
    return msgpack.packb([VERSION, *sizes, [*map(float, header.mean)], [*map(float, header.std)], pictures])


def from_bytes(data: bytes) -> tuple[Header, Any]:
    """The header and the files, which are not decoded here. Malformed data raises a ValueError or a TypeError."""
    version, *fields = msgpack.unpackb(data)
    if version != VERSION:
        raise ValueError(f"their format is {version}, and this srdw-fast reads {VERSION}")
    classes, channels, height, width, mean, std, files = fields
    if not (isinstance(classes, int) and 2 <= classes < 2**63 and 0 < len(files) <= MAX_KEY_SAMPLES):
        raise ValueError(f"they claim {len(files)} samples and {classes} classes")
    return Header(classes, channels, height, width, tuple(map(float, mean)), tuple(map(float, std))), files
