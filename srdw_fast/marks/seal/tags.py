"""The seal's block tags (W3; SRDW's H): 64 bits in the low bits of even elements of the block itself.

With a and b from the block's keyed digest, its tag t is the word for which t x a + b = the copy's id + a keyed pad for
the tensor's name, dtype and shape and the block's index. Whoever has the key can work that sum out from any block, so
intact blocks agree on the copy's id even when nothing else is known. Any other block gives a random word.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.ops.hashing import hash_tiles
from srdw_fast.ops.low_bits import KEEP, exchange_low_bits
from srdw_fast.ops.shifts import Shift
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.table import Span, Spans
from srdw_fast.stored.directory import Layout

BITS = 64
_EVEN = 0


@dataclass(frozen=True)
class Carriers:
    """What the tag carriers of each block hold now."""

    words: np.ndarray
    runs: np.ndarray

    @property
    def full(self) -> np.ndarray:
        return self.runs[:, 2] == BITS


class Blocks:
    """The blocks of some tensors, numbered on from one tensor to the next."""

    def __init__(self, tensors: Sequence[tuple[Entry, Layout]], key: Key) -> None:
        self._key = key
        self.spans = [Span(entry, tile_bytes=layout.block * entry.itemsize) for entry, layout in tensors]
        counts = [layout.blocks for _, layout in tensors]
        self.firsts = np.cumsum([0, *counts]).tolist()
        self._borne = np.repeat(np.array([bool(layout.grid) for _, layout in tensors], bool), counts)
        self.own = self._borne.copy()  # which blocks hold their own tag
        for span, (entry, layout), first in zip(self.spans, tensors, self.firsts, strict=False):
            if layout.grid:
                span.grid, span.seed, span.bits = FORMATS[layout.grid], key.seed("tag place", b"%d" % entry.count), BITS
                for block in layout.bare:
                    self.own[first + block] = False
        self._bearers = Spans(span for span in self.spans if span.bits)

    def of(self, index: int) -> slice:
        return slice(self.firsts[index], self.firsts[index + 1])

    def carriers(self) -> Carriers:
        return self.carriers_later()()

    def carriers_later(self, shift: Shift | None = None) -> Callable[[], Carriers]:
        """For a `traffic.together` block: gives a function to call after it. A shift has a row for each bearer."""
        bits, runs = exchange_low_bits(self._bearers, _EVEN, shift=shift)

        def found() -> Carriers:
            if len(runs) == len(self.own):
                return Carriers(np.packbits(bits).view(np.uint64), runs)
            carriers = Carriers(np.zeros(len(self.own), np.uint64), np.zeros((len(self.own), 3), np.int64))
            carriers.words[self._borne], carriers.runs[self._borne] = np.packbits(bits).view(np.uint64), runs
            return carriers

        return found

    def values(self, carriers: Carriers) -> np.ndarray:
        """t x a + b for the blocks that hold their tag; for the others b, which is their tag in the directory."""
        digests = hash_tiles(self.spans, self._key.derive("seal"), carriers.runs * self.own[:, None])
        return values_of(carriers.words * self.own, digests)

    def write(self, words: np.ndarray) -> None:
        bits = np.unpackbits(words.view(np.uint8)).reshape(-1, BITS)
        bits[~self.own] = KEEP
        exchange_low_bits(self._bearers, _EVEN, bits[self._borne])


def values_of(words: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """t x a + b for each block. `words` has 0 for those that do not hold their tag."""
    both = digests.view(np.uint64)
    return words * (both[:, 1] | np.uint64(1)) + both[:, 0]


def pads(key: Key, name: str, layout: Layout) -> np.ndarray:
    context = f"{layout.dtype} {','.join(map(str, layout.shape))} {name}".encode()
    return np.frombuffer(key.stream("tag pad", 8 * layout.blocks, context), np.uint64)
