"""The commitment: one line of text, with a keyed digest of the original's tensors and a receipt's attachments."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.stored import packing
from srdw_fast.stored.magic import COMMITMENT_FORMAT

VERSION = 1
_PREFIX = f"{COMMITMENT_FORMAT} {VERSION}"
_LINE = re.compile(r"\s+".join([*COMMITMENT_FORMAT.split(), r"(\d{1,9})", r"([0-9a-f]{64})\b"]), re.IGNORECASE)


def line_of(key: Key, tensors: Iterable[tuple[str, tuple[int, ...], bytes]], attachments: Mapping[str, bytes]) -> str:
    """Each tensor is given by its dtype, shape and digest."""
    attached = [(name, hashlib.sha256(data).digest()) for name, data in sorted(attachments.items())]
    return f"{_PREFIX} {key.derive('commitment', packing.plain([sorted(tensors), attached])).hex()}"


def lines_in(text: str) -> list[str]:
    """The commitments in a published text, each as `line_of` writes it."""
    found = _LINE.findall(text)
    if not found:
        raise InputError(f"no commitment found: one reads '{_PREFIX}' and 64 hexadecimal digits")
    if all(version != str(VERSION) for version, _ in found):
        raise InputError(f"the commitment is of format version {found[0][0]}: upgrade srdw_fast to read it")
    return [f"{_PREFIX} {digest.lower()}" for _, digest in found]
