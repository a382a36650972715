"""Reads a payload from a suspect, on disk or in memory, with the key alone."""

from collections.abc import Iterator
from typing import Any

from srdw_fast.errors import InputError
from srdw_fast.forensics.examining import parts_of
from srdw_fast.keys import Key, checked
from srdw_fast.marks import names
from srdw_fast.marks.fingerprint import payloads
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.dequantising import arrangements
from srdw_fast.protection.turning import turned_back


def read_payload(model: Any, key: Key) -> bytes | None:
    """The payload given to `protect`, from an intact or changed model: a path, a hub id, or what `verify` takes.

    It is authenticated, so the result is the exact bytes or None.
    """
    return next(filter(None, (payloads.read(entries, checked(key)) for entries in _parts(model))), None)


def payload_error_rate(model: Any, key: Key, payload: bytes) -> float:
    """The share of a known payload's coded bits that read wrongly, before error correction.

    `read_payload` succeeds up to about 0.01. A model without this payload gives about 0.5.
    """
    if (known := payloads.checked(payload)) is None:
        raise InputError("payload must be the bytes that were given to protect, not None")
    return min(payloads.error_rate(entries, checked(key), known) for entries in _parts(model))


def _parts(model: Any) -> Iterator[list[Entry]]:
    for part in parts_of(model).values():
        yield from (ways := arrangements(names.in_order(part.read())[0]))
        if turned := turned_back(ways[0]):
            yield turned
