"""Which model a suspect's weights came from. A licensee's codes are the same in all products under one key."""

import math
from collections.abc import Mapping

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import codes
from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.matching.sketches import patches
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.dequantising import dequantised
from srdw_fast.protection.receipt import Contents
from srdw_fast.stored.sketch import anchors

_RELATED = 6  # standard deviations of agreement in sign
_QUIETER, _MARK_NOISE = 0.6, 2.0  # a share of the control's variance; the mark's own noise, in units of its change


def likest(weights: Weights, known: Mapping[str, Contents]) -> str:
    """The part of a receipt that these weights are most like."""
    if len(known) < 2:
        return next(iter(known), "")
    scores = {
        name: (_agreement(weights, contents), shared_weights(weights, contents)) for name, contents in known.items()
    }
    return max(scores, key=lambda name: (scores[name][0] * (scores[name][0] > _RELATED), scores[name][1]))


def descends(weights: Weights, contents: Contents) -> bool:
    """For weights that lie as they were marked, however noisy or sparse. Without sketches, only shapes can tell."""
    return (
        _agreement(weights, contents) > _RELATED
        if contents.reference.matrices
        else shared_weights(weights, contents) > 0
    )


def planned_elsewhere(weights: Weights, original: Weights, key: Key, message: bytes, change: float) -> bool:
    """Whether the suspect's fingerprint was planned for other weights than the original's: a sister fine-tune's, say.

    A fingerprint cancels the reading of the weights that it is planned for. Whatever is done to a copy later disturbs
    its bins as much as those of any other key. So if the suspect lies far from the original under a control key, while
    the true bins are still on their targets, that distance was there before it was marked.
    """
    models = [dequantised(weights), dequantised(original)]
    slots = list(map(pattern.slots, models))
    signs = codes.pilot(key, "fingerprint"), codes.encode(key, message), codes.copy_codes(key, [message])[0]
    targets = [np.outer(unit, code).ravel() for unit, code in zip(np.eye(3), signs, strict=True)]
    unexplained = []
    for reader in (key, Key(key.derive("control"))):
        found, own = (pattern.read(*pair).sums / 1.0 for pair in zip(models, [reader] * 2, slots, strict=True))
        known = np.stack([own, *targets], 1)
        rest = found - known @ np.linalg.lstsq(known, found, rcond=None)[0]
        unexplained.append(float(rest @ rest / (own @ own or 1)))
    return unexplained[0] + (_MARK_NOISE * change) ** 2 < _QUIETER * unexplained[1]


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


def shared_weights(weights: Weights, contents: Contents) -> int:
    """How many of the weights are in large tensors of a size that the marked model has."""
    sizes = {listing.layout.count for listing in contents.directory.listings}
    return sum(entry.count for entry in dequantised(weights) if is_large(entry) and entry.count in sizes)
