"""SRDW's key samples, as an attachment of the receipt: a header, a PNG file for each, and the original's logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

VERSION = 2
"""Version 1 lacks the logits."""
ATTACHMENT = "srdw key samples"
MAX_KEY_SAMPLES, MAX_LOGITS = 1000, 2**21
LOGIT = "<f2"


class Header(NamedTuple):
    classes: int
    channels: int
    height: int
    width: int
    mean: Sequence[float]
    std: Sequence[float]


def to_bytes(header: Header, pictures: list[bytes] | bytes, logits: np.ndarray | None) -> bytes:
    """With the PNG files, it is the attachment. With the raw pixels, it is what the labels are drawn from."""
    *sizes, _, _ = header
    fields = [*sizes, [*map(float, header.mean)], [*map(float, header.std)], pictures]
    return msgpack.packb([1, *fields] if logits is None else [VERSION, *fields, logits.astype(LOGIT).tobytes()])


def from_bytes(data: bytes) -> tuple[Header, Any, np.ndarray | None]:
    """The header, the files, which are not decoded, and the logits. Bad data raises a ValueError or a TypeError."""
    version, *fields = msgpack.unpackb(data)
    if version not in (1, VERSION):
        raise ValueError(f"their format is {version}, and this srdw-fast reads up to {VERSION}")
    stored = fields.pop() if version > 1 and fields else b""
    classes, channels, height, width, mean, std, files = fields
    if not (isinstance(classes, int) and 2 <= classes < 2**63 and 0 < len(files) <= MAX_KEY_SAMPLES):
        raise ValueError(f"they claim {len(files)} samples and {classes} classes")
    logits = np.frombuffer(stored, LOGIT).reshape(len(files), classes).astype(np.float32) if version > 1 else None
    if logits is not None and not np.isfinite(logits).all():
        raise ValueError("their logits are not all numbers")
    return Header(classes, channels, height, width, tuple(map(float, mean)), tuple(map(float, std))), files, logits
