"""Bits in one decimal digit of each weight (multipurpose paper, Eqs. 11-12)."""

from bisect import bisect_right
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from srdw_fast import _native
from srdw_fast.errors import InputError
from srdw_fast.ops.compiling import never_compiled
from srdw_fast.ops.tensors.entry import HOST
from srdw_fast.ops.tensors.table import TILE_BYTES, Out, Span, Table, byte_tensor
from srdw_fast.ops.tensors.weights import Weights

if TYPE_CHECKING:
    import torch

MAX_DECIMAL = 12  # beyond it, a float32 times 10^decimal is not exact in float64


@never_compiled
def embed_digits(
    weights: Any, bits: Any, decimal: int = 4, *, repeat: bool = False, pair: tuple[int, int] = (2, 7)
) -> None:
    """Sets that decimal digit of element i to pair[bits[i]], in place. With `repeat`, the bits cycle over all elements.

    Elements are counted across the floating-point tensors, less a module's buffers. `bits` is a tensor, an array, a
    sequence or a string of 0 and 1. If any element cannot hold its digit in its dtype, nothing changes.
    """
    weights, settings, bits = Weights.of(weights), _settings(decimal, pair), _as_bits(bits, repeat)
    period = len(bits)
    if not period:
        if repeat:
            raise InputError("repeat=True needs at least one bit")
        return
    table = _table(weights, None if repeat else period)
    if not repeat:
        placed = [_moved(bits, segment.device) for segment in table.segments]
    elif period <= TILE_BYTES:  # a short message is kept on the devices, for the next call
        placed = weights.cached(("bits", bits.tobytes()), lambda: _cycled(bits, table))
    else:
        placed = _cycled(bits, table)
    with weights.writing():
        refusals = [
            segment.zeros(2) for segment in table.segments
        ]  # how many elements cannot hold their digit, and one of them
        for segment, own, refused in zip(table.segments, placed, refusals, strict=True):
            segment.run(_native.check_digits, settings, own, period, (refused, refused[1:], 1))
        # One segment needs no wait here: its kernel reads the count itself.
        if len(refusals) == 1 or not any(refused[0] for refused in refusals):
            for segment, own, refused in zip(table.segments, placed, refusals, strict=True):
                segment.run(_native.embed_digits, settings, own, period, refused)
        for count, example in (refused.tolist() for refused in refusals):
            if count:
                owner = bisect_right(table.first_elements, example) - 1
                entry = weights.trainable[owner]
                raise InputError(
                    f"element {example - table.first_elements[owner]} of {entry.dtype} tensor {entry.name!r} cannot "
                    f"hold decimal digit {decimal} ({count:,} elements in all are too large or not finite): "
                    "use an earlier decimal or a wider dtype"
                )


@never_compiled
def extract_digits(
    weights: Any, count: int | None = None, decimal: int = 4, *, pair: tuple[int, int] = (2, 7)
) -> "torch.Tensor":
    """The bits of the first `count` elements (default: all), as uint8: 1 where the digit is nearer to pair[1]."""
    weights, settings = Weights.of(weights), _settings(decimal, pair)
    if count is not None and (not isinstance(count, Integral) or count < 0):
        raise InputError(f"count must be a whole number from 0 up, not {count!r}")
    table = _table(weights, count)
    weights.read()
    return byte_tensor(table, (), lambda segment, bits: segment.run(_native.extract_digits, settings, bits), "elements")


def read_digits(weights: Weights, decimal: int) -> np.ndarray:
    """Like `extract_digits` on all elements, but into an array, without torch."""
    table = _table(weights, None)
    bits = np.empty(table.element_count, np.uint8)
    for segment in table.segments:
        segment.run(_native.extract_digits, _settings(decimal, (2, 7)), Out(bits[segment.elements], fresh=True))
    return bits


def _table(weights: Weights, count: int | None) -> Table:
    table = weights.cached(("digits", count), lambda: Table([Span(e) for e in weights.trainable], limit=count))
    if count is not None and count > table.element_count:
        raise InputError(f"{count:,} bits do not fit: the weights have {table.element_count:,} floating-point elements")
    return table


def _settings(decimal: int, pair: tuple[int, int]) -> tuple[int, int, int]:
    if not isinstance(decimal, Integral) or not 1 <= decimal <= MAX_DECIMAL:
        raise InputError(f"decimal must be a whole number from 1 to {MAX_DECIMAL}, not {decimal!r}")
    if len(pair) != 2 or pair[0] == pair[1] or any(digit not in range(10) for digit in pair):
        raise InputError(f"pair must be two different digits from 0 to 9, not {pair!r}")
    return int(decimal), int(pair[0]), int(pair[1])


def _as_bits(bits: Any, to_host: bool) -> Any:
    """Flat, contiguous bytes of 0 and 1: an array, or a tensor that is on a GPU already."""
    if isinstance(bits, str):
        bits = np.frombuffer(bits.encode(), np.uint8) - np.uint8(ord("0"))
    elif getattr(bits, "is_cuda", False) and not to_host:
        if ((bits != 0) & (bits != 1)).any():
            raise InputError("bits must all be 0 or 1")
        return bits.byte().contiguous().view(-1)
    array = np.asarray(bits.detach().cpu() if hasattr(bits, "detach") else bits).reshape(-1)
    if array.dtype.kind in "bu":
        valid = array.max(initial=0) <= 1
    else:
        valid = array.dtype.kind in "if" and bool(((array == 0) | (array == 1)).all())
    if not valid:
        raise InputError("bits must all be 0 or 1")
    return np.ascontiguousarray(array, np.uint8)


def _cycled(bits: np.ndarray, table: Table) -> list[Any]:
    """For each segment, the bits and then one more tile's worth of them."""
    cycled = np.concatenate([bits, np.tile(bits[:TILE_BYTES], -(-TILE_BYTES // len(bits)))[: TILE_BYTES // 2]])
    return [_moved(cycled, segment.device) for segment in table.segments]


def _moved(bits: Any, device: int) -> Any:
    if device == HOST:
        return bits if isinstance(bits, np.ndarray) else bits.cpu()
    import torch

    return torch.as_tensor(bits, device=f"cuda:{device}")
