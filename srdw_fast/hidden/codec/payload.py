"""W1: an image's bits as copyright bits followed by validation bits.

    bits = pack(1234, length=30)
    assert unpack(bits).number == 1234 and unpack(bits).validation == 0

The last 14 bits hold the validation value XOR a hash of the copyright number. A reader who expects one validation value
(0, or the one in a protected model) thus also checks the number, and accepts random bits once in 2**14 times.
"""

import hashlib
from dataclasses import dataclass

from srdw_fast.errors import InputError

VALIDATION_BITS = 14
KEYED_NUMBER_BITS = 32
"""A keyed model's 64 bits begin with 18 zeros, which belong to the check."""


@dataclass(frozen=True)
class Payload:
    """The two parts of a checked message."""

    number: int
    """The copyright bits, w11."""
    validation: int
    """The validation bits, w12."""


def require_bits(bits: str, length: int) -> None:
    if not isinstance(bits, str) or set(bits) - {"0", "1"}:
        raise InputError(f"the message must be a string of 0 and 1, not {bits!r:.60}")
    if len(bits) != length:
        raise InputError(f"this model carries exactly {length} bits, but the message has {len(bits)}")


def number_bits(length: int) -> int:
    if length <= VALIDATION_BITS:
        raise InputError(f"a checked payload needs more than {VALIDATION_BITS} bits, but this model carries {length}")
    return length - VALIDATION_BITS


def _check(number: int) -> int:
    digest = hashlib.blake2s(str(number).encode(), digest_size=2, person=b"srdw-W1.").digest()
    return int.from_bytes(digest) % 2**VALIDATION_BITS


def pack(number: int, length: int, validation: int = 0) -> str:
    """The message of `length` bits that holds a number and its check."""
    width = number_bits(length)
    for name, value, size in (("number", number, width), ("validation value", validation, VALIDATION_BITS)):
        if not isinstance(value, int) or not 0 <= value < 2**size:
            raise InputError(f"the {name} must be a whole number from 0 to {2**size - 1}, not {value!r}")
    return f"{number:0{width}b}{validation ^ _check(int(number)):0{VALIDATION_BITS}b}"


def unpack(bits: str) -> Payload:
    """The number in a message, and the validation value that its check implies."""
    require_bits(bits, len(bits))
    width = number_bits(len(bits))
    number = int(bits[:width], 2)
    return Payload(number, int(bits[width:], 2) ^ _check(number))
