"""How much the fingerprint may change a classifier. With images at hand, that can be measured."""

import warnings
from contextlib import suppress

from torch import Tensor, nn

from srdw_fast import protection
from srdw_fast.errors import InputError, MarkWarning, NoRoomError
from srdw_fast.keys import Key
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE, MOST_CHANGE, Cost
from srdw_fast.protection.applying.options import Options
from srdw_fast.vision.classifier import Classifier, copy_of

MOST_CHANGED, FOR_THE_MESSAGE, FOR_ROBUSTNESS = 0.02, 0.012, 0.005
"""The share of predictions that a stronger fingerprint may change: for a payload, the message, or robustness."""
LEAST_IMAGES = 150
"""Fewer cannot show that."""
HEADROOM = 1.3
"""The core's weights do not move with the fingerprint, so the others must move further."""


def allowances(
    model: nn.Module, classifier: Classifier, key: Key, images: Tensor, options: Options, cost: Cost
) -> list[float]:
    """The values of `max_change` to try, best first. `cost` is the model's, under these options.

    The first is the default where that is enough, and else the most that helps the message and keeps predictions.
    Without a payload, the last gives up the message, for a core that leaves it too few weights.
    """
    payload = options.payload
    if payload and not cost.least <= MOST_CHANGE:
        raise InputError(f"the model is too small for a payload of {len(payload):,} bytes")
    least, change = (min(max(HEADROOM * c, MAX_CHANGE), MOST_CHANGE) for c in (cost.least, cost.full))
    last = [least] if payload else [min(MAX_CHANGE, cost.least / HEADROOM)]
    if change == MAX_CHANGE or not cost.least <= MOST_CHANGE:
        return [MAX_CHANGE, *last]
    before = classifier.predict(images)
    steps = [(change * 0.75**n, FOR_ROBUSTNESS) for n in range(8) if change * 0.75**n > 1.1 * least]
    steps.append((least, MOST_CHANGED if payload else FOR_THE_MESSAGE))
    for change, allowed in steps if len(images) >= LEAST_IMAGES else ():
        trial = copy_of(model)
        with warnings.catch_warnings(action="ignore", category=MarkWarning), suppress(NoRoomError):
            protection.protect(trial, key, "", max_change=change, payload=payload, exclude=options.exclude)
            after = Classifier(trial, classifier.format, classifier.device).predict(images)
            if (after != before).float().mean() <= allowed:
                return [change, *last]
    if payload and least > MAX_CHANGE:
        remedy = f"shorten it, give {LEAST_IMAGES} images or more, or set max_change to {least:.3f} to accept that"
        raise NoRoomError(f"the payload may change over {MOST_CHANGED:.0%} of the model's predictions: {remedy}")
    return [MAX_CHANGE, *last]
