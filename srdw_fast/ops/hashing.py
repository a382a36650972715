"""Standard BLAKE3 of each block of each tensor."""

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from srdw_fast import _native
from srdw_fast.errors import InputError
from srdw_fast.ops.compiling import never_compiled
from srdw_fast.ops.tensors import traffic
from srdw_fast.ops.tensors.table import Out, Span, Table, byte_tensor
from srdw_fast.ops.tensors.weights import Weights

if TYPE_CHECKING:
    import torch

MIN_BLOCK_BYTES = 1024
MAX_BLOCK_BYTES = 1 << 40


@never_compiled
def hash_blocks(weights: Any, key: bytes | None = None, block_bytes: int = 65536) -> "torch.Tensor":
    """A uint8 tensor [blocks, 32]: the BLAKE3 digest, plain or under a 32-byte key, of each block of each tensor.

    Each tensor's bytes, in logical order, are cut into blocks; its last may be short, and an empty tensor has none.
    """
    weights = Weights.of(weights)
    if key is not None and (not isinstance(key, bytes) or len(key) != 32):
        raise InputError("key must be None or 32 bytes, such as Key.derive returns")
    if not isinstance(block_bytes, Integral) or not MIN_BLOCK_BYTES <= block_bytes <= MAX_BLOCK_BYTES:
        raise InputError(f"block_bytes must be a whole number from {MIN_BLOCK_BYTES} to 2^40, not {block_bytes!r}")

    def prepare() -> tuple[Table, int]:
        spans = [Span(entry, tile_bytes=int(block_bytes)) for entry in weights.entries]
        return Table(spans, raw=True), longest_tile(spans)

    table, longest = weights.cached(("hash", block_bytes), prepare)
    weights.read()
    return byte_tensor(
        table, (32,), lambda segment, out: segment.run(_native.hash_blocks, key, 0, out, longest), "tiles"
    )


def hash_tiles(spans: Sequence[Span], key: bytes | None, cleared: np.ndarray | None = None) -> np.ndarray:
    """Each tile's keyed digest, as if the carrier bits of its run in `cleared` (see `exchange_low_bits`) were 0."""
    table, longest = Table(spans), longest_tile(spans)
    digests = np.empty((table.tile_count, 32), np.uint8)
    for segment in table.segments:
        runs = 0 if cleared is None else cleared[segment.tiles]
        segment.run(_native.hash_blocks, key, runs, Out(digests[segment.tiles], fresh=True), longest)
    return digests


def hash_around_tags(table: Table, key: bytes, own: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """The bits that `exchange_low_bits` reads among even elements, and then each tile's keyed digest, in one wait.

    Tiles that are true in `own` are hashed as if those bits were 0. No tile has more than `longest` bytes.
    """
    bits, digests = np.zeros(table.bit_count, np.uint8), np.empty((table.tile_count, 32), np.uint8)
    with traffic.together():
        for segment in table.segments:
            cleared = segment.keep(own[segment.tiles].view(np.uint8))
            runs = segment.zeros(3 * len(cleared)).reshape(-1, 3)
            segment.run(_native.exchange_low_bits, 0, 0, Out(bits), runs)
            runs *= cleared[:, None]
            segment.run(_native.hash_blocks, key, runs, Out(digests[segment.tiles], fresh=True), longest)
    return bits, digests


def longest_tile(spans: Sequence[Span]) -> int:
    """No tile has more bytes."""
    largest = max([span.entry.count * span.entry.itemsize for span in spans], default=0)
    return min(largest, max([span.tile_bytes for span in spans], default=0))
