"""Puts back what the record holds, and digests the original, by which the result is checked."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from srdw_fast.keys import Key
from srdw_fast.marks import hiding, patches
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.marks.low_rank import pattern as low_rank
from srdw_fast.marks.patches import Tensors
from srdw_fast.marks.scales import pattern as scales
from srdw_fast.marks.seal import sealing
from srdw_fast.ops.hashing import hash_tiles
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import TILE_BYTES, Span
from srdw_fast.stored.directory import Directory
from srdw_fast.stored.record import Record


def undo(record: Record, tensors: Tensors, key: Key, directory: Directory, exponents: hiding.Moves) -> None:
    """Takes the marks off some or all of an intact model's tensors, last mark first."""
    sealing.undo(tensors, key, directory, record.displaced)
    hiding.move(tensors, exponents)
    if record.scales:
        scales.undo(tensors, key, record.scales)
    kept = patches.union(patches.places_of(record.edits), patches.places_of(record.digits))
    low_rank.undo(tensors, key, record.pushes, directory.message, patches.union(kept, record.unpushed))
    if record.fingerprint:
        pattern.shift(tensors, key, record.fingerprint, kept, undo=True)
    patches.write(tensors, record.digits)
    patches.write(tensors, record.edits)


def tensor_digests(entries: Sequence[Entry], key: Key) -> list[bytes]:
    """A keyed digest of each tensor's bytes."""
    return digests_later(entries, key)()


def digests_later(entries: Sequence[Entry], key: Key) -> Callable[[], list[bytes]]:
    """The same for a `traffic.together` block: gives a function to call after it."""
    hashes = hash_tiles([Span(entry) for entry in entries], key.derive("original"))

    def digests() -> list[bytes]:
        blocks, ends = hashes.tobytes(), accumulate((32 * -(-e.nbytes // TILE_BYTES) for e in entries), initial=0)
        return [hashlib.sha256(blocks[start:stop]).digest() for start, stop in pairwise(ends)]

    return digests


def model_digest(digests: Sequence[bytes]) -> bytes:
    return hashlib.sha256(b"".join(digests)).digest()
