"""The numbers in raw tensors: narrow floats, and integers that are packed into words."""

import numpy as np

from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_bytes


def _minifloat(exponent: int, mantissa: int, bias: int) -> np.ndarray:
    """Each pattern's value. The few that mean infinity or NaN in some formats are read as numbers, or as 0."""
    fields, fractions = np.divmod(np.arange(1 << exponent + mantissa), 1 << mantissa)
    sizes = ((fields > 0) + fractions / (1 << mantissa)) * 2.0 ** (np.maximum(fields, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


FP4 = _minifloat(2, 1, 1)
BYTE_VALUES = {
    "uint8": np.arange(256, dtype=np.float32),
    "int8": np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32),
    "float8_e4m3fn": _minifloat(4, 3, 7),
    "float8_e4m3fnuz": _minifloat(4, 3, 8),
    "float8_e5m2": _minifloat(5, 2, 15),
    "float8_e5m2fnuz": _minifloat(5, 2, 16),
    "float8_e8m0fnu": np.append(2.0 ** np.arange(-127, 128), 0).astype(np.float32),
}
_WIDE = {"float16", "float32", "float64", "int16", "int32", "int64"}


def patterns(entry: Entry, *shape: int) -> np.ndarray:
    """Its bits where they lie, in its own shape or in this one."""
    if entry.itemsize > 8:
        raise ValueError(f"{entry.name} is {entry.dtype}")
    return to_bytes(entry).view(f"u{entry.itemsize}").reshape(shape or entry.shape)


def values(bits: np.ndarray, dtype: str) -> np.ndarray:
    """Bit patterns as float32."""
    if dtype in BYTE_VALUES:
        return BYTE_VALUES[dtype][bits]
    if dtype == "bfloat16":
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if dtype not in _WIDE:
        raise ValueError(f"{dtype} holds no numbers")
    with np.errstate(all="ignore"):
        return bits.view(dtype).astype(np.float32)


def floats(entry: Entry) -> np.ndarray:
    """All of a small tensor, flat."""
    return values(patterns(entry, -1), entry.dtype)


def unpacked(words: np.ndarray, bits: int, wanted: int | np.ndarray) -> np.ndarray:
    """The first so many fields of each row, or those at these places. A row is one stream of bits, lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    count = wanted if isinstance(wanted, int) else int(wanted.max(initial=-1)) + 1
    if not 1 <= bits <= 8 or count * bits > 8 * data.shape[1]:
        raise ValueError(f"the rows do not hold {count} fields of {bits} bits")
    at, shifts = np.divmod((np.arange(count) if isinstance(wanted, int) else wanted) * bits, 8)
    fields: np.ndarray = data.take(at, 1)
    if 8 % bits:
        fields = fields | data.take(at + 1, 1, mode="clip").astype(np.uint16) << 8
    return (fields >> shifts.astype(np.uint8)).astype(np.uint8, copy=False) & (1 << bits) - 1
