"""How much the fingerprint may change a classifier. With images at hand, that can be measured."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn

from srdw_fast import progress, protection
from srdw_fast.errors import InputError, MarkWarning, NoRoomError
from srdw_fast.keys import Key
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE, MOST_CHANGE, Cost
from srdw_fast.protection.applying.options import Options
from srdw_fast.vision.classifier import copy_of

FOR_ROBUSTNESS, AT_THE_DEFAULT, FOR_THE_MESSAGE, FOR_A_PAYLOAD = 0.25, 0.4, 0.6, 1.0
"""Of the predictions that all marks may change, the share that the fingerprint alone may, by what it is needed for."""
LEAST_IMAGES = 150
"""Fewer cannot show that a fingerprint above the default is harmless."""
HEADROOM, JUST_SHORT = 1.3, 0.99
"""Against the least that holds the message. The core's weights do not move with the fingerprint, so others must."""


class Allowance(NamedTuple):
    max_change: float
    spare: float  # for a core that leaves the message too few weights


def check_room(options: Options, cost: Cost) -> None:
    if options.payload and not cost.least <= MOST_CHANGE:
        raise InputError(f"the model is too small for a payload of {len(options.payload):,} bytes")


def allowance(options: Options, cost: Cost, images: int, used: Callable[[float, bool], float]) -> Allowance:
    """The strongest fingerprint that the predictions can bear. `cost` is the model's, under these options.

    `used(max_change, wary)` is the share of the allowed changes that such a fingerprint takes. What is merely nice to
    have is judged warily. The message is given up last, and a payload never.
    """
    least = min(HEADROOM * cost.least, MOST_CHANGE)
    bare = min(MAX_CHANGE, cost.least / HEADROOM)
    for change, share in _steps(options, cost, least, bare):
        if (change <= MAX_CHANGE or images >= LEAST_IMAGES) and used(change, change > least) <= share:
            break
    else:
        if options.payload:
            remedy = f"shorten it, give {LEAST_IMAGES} images or more, or set max_change to {least:.3f} to accept that"
            raise NoRoomError(f"the payload may change too many of the model's predictions: {remedy}")
    if change < cost.least <= (MAX_CHANGE if images < LEAST_IMAGES else MOST_CHANGE):
        outcome = "the fingerprint holds no message, since one that does would change too many predictions"
        progress.LOG.warning("srdw: %s; to have one, set max_change and lower min_agreement", outcome)
    return Allowance(change, change if options.payload else min(change, bare))


def _steps(options: Options, cost: Cost, least: float, bare: float) -> Iterator[tuple[float, float]]:
    """Values of `max_change`, best first, each with the share that it may take."""
    if cost.least <= MOST_CHANGE:
        stronger = (min(HEADROOM * cost.full, MOST_CHANGE) * 0.75**n for n in range(8))
        yield from ((change, FOR_ROBUSTNESS) for change in stronger if change > max(1.1 * least, MAX_CHANGE))
        if least < MAX_CHANGE:
            yield MAX_CHANGE, AT_THE_DEFAULT
        yield least, FOR_A_PAYLOAD if options.payload else FOR_THE_MESSAGE
    if not options.payload:
        if MAX_CHANGE < cost.least <= MOST_CHANGE:  # At the default, so small a model may get no fingerprint at all.
            yield JUST_SHORT * cost.least, AT_THE_DEFAULT
        yield from ((bare / 2**n, AT_THE_DEFAULT) for n in range(4))


def fingerprinted(model: nn.Module, key: Key, message: str, options: Options, change: float) -> nn.Module | None:
    """A copy with the marks of `sf.protect` alone, if they fit."""
    progress.LOG.info("srdw: trying the fingerprint alone, at a max_change of %.3g", change)
    trial = copy_of(model)
    try:
        with warnings.catch_warnings(action="ignore", category=MarkWarning):
            protection.protect(trial, key, message, max_change=change, payload=options.payload, exclude=options.exclude)
    except NoRoomError:
        return None
    return trial
