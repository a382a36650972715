"""The keyed signs that the fingerprint and the digits carry: pilot, message and copy code."""

import hmac
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from srdw_fast.keys import Key

LENGTH = 512  # signs in each code
SHORT_MESSAGE = 24  # bytes that fit in the message code

_LONG = 255  # in the length byte: the rest is a digest of the message
_TAG, _DATA, _PARITY = 7, 32, 32
_ERASURES = (0, 10, 18, 26)  # how many of the faintest bytes each attempt gives up on
LOG10_COLLISION = math.log10((1 + len(_ERASURES)) / 2 ** (8 * _TAG))  # the chance that a wrong summary passes


def pilot(key: Key, mark: str) -> np.ndarray:
    """Common to all of an owner's copies."""
    return _signs(key.stream(f"{mark} pilot", LENGTH // 8))


def copy_codes(key: Key, messages: Sequence[bytes]) -> np.ndarray:
    """A row for each message, independent of every other."""
    return _signs(b"".join(key.stream("copy code", LENGTH // 8, message) for message in messages)).reshape(-1, LENGTH)


def summary(key: Key, message: bytes) -> bytes:
    """What the message code holds: a length and a short message, or the digest of a long one."""
    if len(message) > SHORT_MESSAGE:
        return bytes([_LONG]) + key.derive("long message", message)[:SHORT_MESSAGE]
    return bytes([len(message)]) + message.ljust(SHORT_MESSAGE, b"\0")


def short_message(held: bytes) -> bytes | None:
    """The message in a summary, unless it was too long to be there."""
    return None if held[0] == _LONG else held[1 : 1 + held[0]]


def encode(key: Key, message: bytes) -> np.ndarray:
    """The summary, encrypted under its own tag and extended with Reed-Solomon parity."""
    return _signs(with_parity(_encrypted(key, summary(key, message)), _PARITY))


def random_halves(key: Key, summaries: Sequence[bytes]) -> np.ndarray:
    """A row for each summary: the start of its message code, whose signs are independent, unlike the parity's."""
    return _signs(b"".join(_encrypted(key, held) for held in summaries)).reshape(-1, 8 * _DATA)


def decode(key: Key, readings: np.ndarray) -> bytes | None:
    """The summary, from noisy readings of the message code."""
    if held := _opened(key, np.packbits(readings[: 8 * _DATA] < 0).tobytes()):
        return held
    return next(filter(None, (_opened(key, data) for data in corrections(readings, _PARITY, _ERASURES))), None)


def with_parity(data: bytes, parity: int) -> bytes:
    return bytes(_codec(parity).encode(data))


def corrections(readings: np.ndarray, parity: int, erasures: Sequence[int]) -> Iterator[bytes]:
    """What a block's data may be, from noisy signs. Each attempt gives up on so many of the faintest bytes."""
    from reedsolo import ReedSolomonError

    word = np.packbits(readings < 0).tobytes()
    faintest = np.argsort(np.abs(readings).reshape(-1, 8).min(1), kind="stable").tolist()
    for count in erasures:
        try:
            yield bytes(_codec(parity).decode(word, erase_pos=faintest[:count])[0])
        except ReedSolomonError:
            continue


def _encrypted(key: Key, held: bytes) -> bytes:
    tag = key.derive("message tag", held)[:_TAG]
    return tag + _masked(key, tag, held)


def _opened(key: Key, data: bytes) -> bytes | None:
    held = _masked(key, data[:_TAG], data[_TAG:])
    return held if hmac.compare_digest(key.derive("message tag", held)[:_TAG], data[:_TAG]) else None


def _masked(key: Key, tag: bytes, data: bytes) -> bytes:
    return (int.from_bytes(data) ^ int.from_bytes(key.derive("message mask", tag)[: len(data)])).to_bytes(len(data))


def _signs(data: bytes) -> np.ndarray:
    return 1 - 2 * np.unpackbits(np.frombuffer(data, np.uint8)).view(np.int8)


@cache
def _codec(parity: int) -> Any:
    from reedsolo import RSCodec

    return RSCodec(parity)
