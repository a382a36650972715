"""Which model a suspect's weights came from. A licensee's codes are the same in all products under one key."""

import math
from collections.abc import Mapping

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import codes
from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.marks.scales import pattern as scales
from srdw_fast.matching.sketches import patches
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.dequantising import dequantised
from srdw_fast.protection.receipt import Contents
from srdw_fast.stored.plan import Slot
from srdw_fast.stored.record import Record
from srdw_fast.stored.scales import Place
from srdw_fast.stored.sketch import anchors

_RELATED = 6  # standard deviations of agreement in sign
_QUIETER = 0.6  # a share of the control's variance
_MARK_NOISE = 1.2  # a margin on the noise that the mark itself adds to the control
_SPREAD = 0.6  # of the magnitudes of bell-shaped weights, in their RMS


def likest(weights: Weights, known: Mapping[str, Contents]) -> str:
    """The part of a receipt that these weights are most like."""
    if len(known) < 2:
        return next(iter(known), "")
    scores = {name: (_agreement(weights, contents), _shared(weights, contents)) for name, contents in known.items()}
    return max(scores, key=lambda name: (scores[name][0] * (scores[name][0] > _RELATED), scores[name][1]))


def descends(weights: Weights, contents: Contents) -> bool:
    """For weights that lie as they were marked, however noisy or sparse. Without sketches, only shapes can tell."""
    return _agreement(weights, contents) > _RELATED if contents.reference.matrices else _shared(weights, contents) > 0


def planned_elsewhere(weights: Weights, original: Weights, key: Key, message: bytes, record: Record) -> bool:
    """Whether the suspect's fingerprint was planned for other weights than the original's: a sister fine-tune's, say.

    A fingerprint cancels the reading of the weights that it is planned for. Whatever is done to a copy later disturbs
    its bins as much as those of any other key. So if the suspect lies far from the original under a control key, while
    the true bins are still on their targets, that distance was there before it was marked.
    """
    models = [dequantised(weights), dequantised(original)]
    slots, moves = list(map(pattern.slots, models)), record.scales.moves if record.scales else ()
    size = next((size for size in scales.SIZES if all(_has_size(move.place, size) for move in moves)), None)
    if size is None or not (moves or record.fingerprint):
        return False

    def bins(at: int, reader: Key) -> np.ndarray:
        if moves:
            return scales.read(scales.in_slots(models[at], slots[at]), reader, [size])[size] / 1.0
        return pattern.read(models[at], reader, slots[at]).sums / 1.0

    signs = codes.pilot(key, "fingerprint"), codes.encode(key, message), codes.copy_codes(key, [message])[0]
    targets = [np.outer(unit, code).ravel() for unit, code in zip(np.eye(3), signs, strict=True)]
    unexplained, moved = [], []
    for reader in (key, Key(key.derive("control"))):
        found, own = bins(0, reader), bins(1, reader)
        moved.append(float(np.square(found - own).sum() / (own @ own or 1)))
        known = np.stack([own, *targets], 1)
        rest = found - known @ np.linalg.lstsq(known, found, rcond=None)[0]
        unexplained.append(float(rest @ rest / (own @ own or 1)))
    if moves:  # each of a bin's cells takes its share of the bin's move
        noise = math.sqrt(moved[0] * BINS / sum(math.prod(place.cells) for place in {move.place for move in moves}))
    else:
        noise = record.fingerprint.change / _SPREAD if record.fingerprint else 0
    return unexplained[0] + (_MARK_NOISE * noise) ** 2 < _QUIETER * unexplained[1]


def _has_size(place: Place, size: int) -> bool:
    return scales.place_of((place.height, place.width), Slot(place.rank, 0), size) == place


def _agreement(weights: Weights, contents: Contents) -> float:
    """How far the signs follow the receipt's sketches, in standard deviations."""
    entries = dequantised(weights)
    placed = {(entries[n].matrix, slot.rank): entries[n] for n, slot in pattern.slots(entries).items()}
    agreeing = compared = 0.0
    for known in contents.reference.matrices.values():
        if entry := placed.get((known.sketch.shape, known.slot.rank)):
            products = np.sign(patches(entry, anchors(entry.matrix), False)) * known.sketch.patches()
            agreeing, compared = agreeing + products.sum(), compared + np.count_nonzero(products)
    return agreeing / math.sqrt(compared or 1)


def _shared(weights: Weights, contents: Contents) -> int:
    """How many of the weights are in large tensors of a size that the marked model has."""
    sizes = {listing.layout.count for listing in contents.directory.listings}
    return sum(entry.count for entry in dequantised(weights) if is_large(entry) and entry.count in sizes)
