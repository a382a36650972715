"""A few values of each of many tensors, read in one launch. Shapes alone decide which, so every device agrees."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from srdw_fast.ops.elements import gather
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS


def scattered(count: int, stop: int) -> np.ndarray:
    """One index in each of `count` equal cells below `stop`, at places that keep step with no row length."""
    cells = np.arange(count)
    return (cells * stop + ((cells + 1) ** 2 * 0x9E3779B1 >> 8 & 0xFFFF) * stop // 0x10000) // count


def values_at(entries: Sequence[Entry], indices: Sequence[np.ndarray]) -> np.ndarray:
    """The float32 values at each tensor's increasing indices, joined."""
    return values_later(entries, indices)()


def values_later(entries: Sequence[Entry], indices: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
    """The same for a `traffic.together` block: gives a function to call after it."""
    if not entries:
        return lambda: np.empty(0, np.float32)
    lengths = [len(own) for own in indices]
    starts = np.cumsum([0, *(entry.count for entry in entries[:-1])])
    positions = starts.repeat(lengths)
    positions += np.concatenate(indices)
    patterns = gather(entries, positions)
    return partial(_joined_values, patterns, [entry.dtype for entry in entries], lengths)


def spread(entries: Sequence[Entry], count: int) -> np.ndarray:
    """A row of `count` values for each tensor. Tensors of one size are read at the same places."""
    return values_at(entries, [_places(count, entry.count) for entry in entries]).reshape(-1, count)


_places = lru_cache(maxsize=256)(scattered)


def _joined_values(patterns: np.ndarray, dtypes: list[str], lengths: list[int]) -> np.ndarray:
    if len(set(dtypes)) == 1:
        return _as_values(patterns, dtypes[0])
    values, codes = np.empty(len(patterns), np.float32), np.repeat([FORMATS[name].code for name in dtypes], lengths)
    for dtype in set(dtypes):
        own = codes == FORMATS[dtype].code
        values[own] = _as_values(patterns[own], dtype)
    return values


def _as_values(patterns: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (patterns.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return patterns.astype(f"u{FORMATS[dtype].itemsize}", copy=False).view(dtype).astype(np.float32, copy=False)
