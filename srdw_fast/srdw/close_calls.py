"""The share of predictions that a shift of the logits is expected to change.

Counting the changes would need far more images: of 100, a shift that changes 2% changes anything from none to five.
"""

import torch
from torch import Tensor

CLOSE_SHARE, LEAST_CLOSE = 0.15, 40
"""The close calls are this share of the images, those with the smallest lead, or up to half if that is too few."""
LEAST_DENSITY, SCALE_CLASSES = 0.3, 10
"""Images a unit of lead, near a lead of 0, in units of the RMS of the ten best logits.

A model is surer of its training images than of new ones, so a lower density is not believed.
"""
NEW_IMAGES = 1.35
"""Their density, against that of training images, where a model is not sure of those."""
NEAREST_SHARE, LEAST_NEAREST = 0.05, 60
"""Leads crowd towards 0. How much is measured on this share of all images, or on this many."""
ENOUGH_A_CLASS, PAIRINGS, RIVALS = 9, 16, 32


def expected_changes(
    logits: Tensor, shifts: Tensor, others: Tensor | None = None, wary: bool = True, familiar: bool = False
) -> float:
    """`others` has the logits of further images of the domain. Unless `wary`, the model is as sure as it seems.

    `familiar` images may be those that it was trained on, and no others stand for new ones.

    With few images for each class, most classes are in no close call. The shifts are then also tried on the others.
    That misses how much more the classes in play move than the rest, so the larger estimate is taken.
    """
    every = logits if others is None else torch.cat([logits, others])
    best, classes = every.topk(min(RIVALS, every.shape[1]))
    scale = (best[:, :SCALE_CLASSES] - best[:, :SCALE_CLASSES].mean(1, keepdim=True)).std().clamp_min(1e-6)
    density = _close(best[:, 0] - best[:, 1], NEAREST_SHARE, LEAST_NEAREST)[1]
    density = max(density * (NEW_IMAGES if wary and familiar else 1), wary * LEAST_DENSITY / scale)
    winners = classes[: len(logits), :1]
    after = (logits + shifts).gather(1, winners)[:, 0] - (logits + shifts).scatter(1, winners, -torch.inf).amax(1)
    own = _changes(best[: len(logits), 0] - best[: len(logits), 1], after, density)
    if others is None or len(logits) > ENOUGH_A_CLASS * logits.shape[1]:
        return own

    def paired(turn: int) -> float:
        moved = best + shifts[(torch.arange(len(every))[:, None] + turn) % len(shifts), classes]
        return _changes(best[:, 0] - best[:, 1], moved[:, 0] - moved[:, 1:].amax(1), density)

    return max(own, sum(map(paired, range(1, PAIRINGS + 1))) / PAIRINGS)


def _close(leads: Tensor, share: float, least: int) -> tuple[Tensor, Tensor]:
    """The lead that this share of the images, or this many, stay under, and the images a unit of lead below it."""
    share = min(0.5, max(share, least / len(leads)))
    close = leads.quantile(share, interpolation="higher").clamp_min(1e-6)
    return close, share / close


def _changes(before: Tensor, after: Tensor, density: Tensor) -> float:
    """From the winners' leads. A close call's might as well have been any other, at the `density` of those near 0."""
    close, own_density = _close(before, CLOSE_SHARE, LEAST_CLOSE)
    falls = torch.where(before <= close, ((before - after) / close).clamp(-1, 1), 0)
    # The mean size of the shifts is the steadier estimate. But where three classes nearly tie, most leads fall.
    near = max(falls.abs().mean() / 2, falls.clamp_min(0).mean())
    # Small shifts meet only the crowd near 0, and large ones all the close calls.
    crowding = 1 + (density / own_density - 1).clamp_min(0) * (1 - near / (own_density * close)).clamp_min(0) ** 4
    return float(near * crowding + ((before > close) & (after < 0)).float().mean())
