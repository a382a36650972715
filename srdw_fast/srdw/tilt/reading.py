"""Reads the tilt in a suspect's answers. Nothing here sees the signs, so the p-value stays a true bound."""

import torch
from torch import Tensor

from srdw_fast.srdw.tilt.directions import Directions, Seen, spread

TEMPERATURE = 3.0
"""Answers are compared as probabilities at this temperature: a student's logits mean little where those are tiny."""
LIKENESSES = (0.25, 0.5, 1.0, 2.0, 4.0)
"""A student is softer or sharper than its teacher, so the original is subtracted at these multiples of it."""
RIDGE = 0.1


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
        moments = spread(coordinates, expected[:, number])
        ridge = RIDGE * moments.diagonal().mean().clamp_min(1e-30) * torch.eye(len(moments))
        found.append(torch.linalg.solve(moments + ridge, coordinates.T @ rest))
    return torch.stack(found)
