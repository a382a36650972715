"""Reads the tilt in a suspect's answers. The readings never see the signs, so the p-value stays a true bound."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast.marks import chance
from srdw_fast.srdw.tilt.directions import Directions, Seen, spread

TEMPERATURE = 4.0
"""Answers are compared as probabilities at this temperature: a student's logits mean little where those are tiny."""
LIKENESSES = (0.25, 0.5, 1.0, 2.0, 4.0)
"""A student is softer or sharper than its teacher, so the original is subtracted at these multiples of it."""
RIDGE = 0.03


@dataclass(frozen=True)
class TiltEvidence:
    """How far a suspect's answers to ordinary images lean the way of the keyed tilt."""

    z: float  # the lean, in standard deviations of what a model that is independent of the key shows
    log10_p: float  # bounds the chance of such a lean in that model, for this test alone
    images: int  # how many the suspect was asked about


def evidence(leans: Tensor, signs: Tensor, images: int) -> TiltEvidence:
    return TiltEvidence(*chance.correlation(leans.flatten().numpy(), signs.flatten().numpy()), images)


def readings(directions: Directions, seen: Seen, answers: Tensor) -> Tensor:
    """[classes, directions]: how far the suspect leans along each. `answers` are logits, which may hold -infinity."""
    features, logits = (tensor.double() for tensor in seen)
    classes = directions.classes

    def shares(scores: Tensor, multiple: float = 1.0) -> Tensor:
        return (scores.double() / (TEMPERATURE * multiple)).softmax(1)[:, classes]

    expected = shares(logits)
    known = torch.stack([shares(logits, multiple) for multiple in LIKENESSES], 2)
    found = []
    for number, (mix, given) in enumerate(zip(directions.mixes, shares(answers).T, strict=True)):
        likeness = torch.cat([known[:, number], torch.ones(len(given), 1)], 1)
        rest = given - likeness @ (torch.linalg.pinv(likeness, rtol=1e-6) @ given)
        coordinates = features @ (directions.axes @ mix)
        sizes, vectors = torch.linalg.eigh(spread(coordinates, expected[:, number]))
        # Whitened, so that the longer directions, which carry more of the tilt, do not spill into the others.
        found.append(vectors @ (vectors.T @ (coordinates.T @ rest) / (sizes + RIDGE * sizes.mean() + 1e-30).sqrt()))
    return F.normalize(torch.stack(found), dim=1)  # A class that the student gets badly wrong must not drown the rest.
