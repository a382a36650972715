"""How much the fingerprint may change a classifier. With images at hand, that can be measured."""

import math
import warnings

from torch import Tensor, nn

from srdw_fast import progress, protection
from srdw_fast.errors import InputError, MarkWarning, NoRoomError
from srdw_fast.keys import Key
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE, MOST_CHANGE, Cost
from srdw_fast.protection.applying.options import Options
from srdw_fast.srdw.costs import Costs, Excess
from srdw_fast.vision.classifier import Classifier, copy_of

MOST_CHANGED, FOR_THE_MESSAGE, FOR_ROBUSTNESS = 0.02, 0.012, 0.005
"""The share of predictions that a stronger fingerprint may change: for a payload, the message, or robustness."""
LEAST_IMAGES = 150
"""Fewer cannot show that."""
GRAVE = 2
"""Over this multiple of the predictions that may change, a fingerprint leaves no room for a core that does no harm."""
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
        if (trial := _fingerprinted(model, key, options, change)) is not None:
            after = Classifier(trial, classifier.format, classifier.device).predict(images)
            if (after != before).float().mean() <= allowed:
                return [change, *last]
    if payload and least > MAX_CHANGE:
        remedy = f"shorten it, give {LEAST_IMAGES} images or more, or set max_change to {least:.3f} to accept that"
        raise NoRoomError(f"the payload may change over {MOST_CHANGED:.0%} of the model's predictions: {remedy}")
    return [MAX_CHANGE, *last]


def affordable(model: nn.Module, key: Key, options: Options, cost: Cost, costs: Costs, change: float) -> float:
    """`change` or, where the fingerprint alone costs too much at that, less. The message is given up last."""

    def excess_at(change: float) -> Excess | None:
        progress.LOG.info("srdw: trying the fingerprint alone, at a max_change of %.3g", change)
        trial = _fingerprinted(model, key, options, change)
        return Excess("no room") if trial is None else costs.excess_now(trial)

    if change > MAX_CHANGE or not math.isfinite(cost.least) or not (first := excess_at(change)):
        return change  # One above the default was measured already.
    least = HEADROOM * cost.least
    steps = [least] if least < min(change, cost.full) else []
    if (grave := first.harms or first.multiple > GRAVE) and not options.payload:
        steps += [min(least, change) / 2**n for n in (1, 2, 3)]
    for step in steps:
        if (found := excess_at(step)) != first or grave:
            change = step
        if not found:
            break
    if change < cost.least <= MAX_CHANGE:
        outcome = "the fingerprint holds no message, since one that does would change too many predictions"
        progress.LOG.warning("srdw: %s; to have one, set max_change and lower min_agreement", outcome)
    return change


def _fingerprinted(model: nn.Module, key: Key, options: Options, change: float) -> nn.Module | None:
    """A copy with the marks of `sf.protect` alone, if they fit."""
    trial = copy_of(model)
    try:
        with warnings.catch_warnings(action="ignore", category=MarkWarning):
            protection.protect(trial, key, "", max_change=change, payload=options.payload, exclude=options.exclude)
    except NoRoomError:
        return None
    return trial
