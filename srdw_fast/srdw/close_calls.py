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
PAIRINGS = 16


def _lead(logits: Tensor, labels: Tensor) -> Tensor:
    """How far each label's logit is ahead of the best other one."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


def expected_changes(logits: Tensor, shifts: Tensor, others: Tensor | None = None, wary: bool = True) -> float:
    """`others` has the logits of further images of the domain. Unless `wary`, the model is as sure as it seems.

    With few images for each class, most classes are in no close call. The shifts are then also tried on the others.
    """
    own = _changes(logits, shifts, wary)
    weight = logits.shape[1] / (logits.shape[1] + len(logits))
    if others is None or weight < 0.1:
        return own
    every = torch.cat([logits, others])
    places = torch.arange(len(every))
    paired = sum(_changes(every, shifts[(places + turn) % len(shifts)], wary) for turn in range(1, PAIRINGS + 1))
    return (1 - weight) * own + weight * paired / PAIRINGS


def _changes(logits: Tensor, shifts: Tensor, wary: bool) -> float:
    """A close call's lead might as well have been any other up to `close`."""
    winners = logits.argmax(1)
    before, after = _lead(logits, winners), _lead(logits + shifts, winners)
    share = min(0.5, max(CLOSE_SHARE, LEAST_CLOSE / len(logits)))
    close = before.quantile(share, interpolation="higher").clamp_min(1e-6)
    falls = torch.where(before <= close, ((before - after) / close).clamp(-1, 1), 0)
    # The mean size of the shifts is the steadier estimate. But where three classes nearly tie, most leads fall.
    chance = max(falls.abs().mean() / 2, falls.clamp_min(0).mean()) + ((before > close) & (after < 0)).float().mean()
    best = logits.topk(min(SCALE_CLASSES, logits.shape[1])).values
    scale = (best - best.mean(1, keepdim=True)).std().clamp_min(1e-6)
    return float(chance * max(1, wary * LEAST_DENSITY / scale / (share / close)))
