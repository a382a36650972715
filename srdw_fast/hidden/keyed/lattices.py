"""How a marked picture was scaled, turned and stretched: the lattices on which its tile may repeat.

The evidence correlates with itself when it is shifted by whole tiles. Guesses are scored by that, a few shifts each,
and the best are sharpened on ever longer shifts and then on the spectrum's peaks. No key takes part.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from srdw_fast.hidden.keyed.spectrum import Spectrum, combinations, sample

_PERIODS = ((20.0, 45.0), (45.0, 100.0))  # The sides that are tried, in two groups that use different frequencies.
_STEP = 0.008  # Between guesses, as a share of a side.
_MOST_STRETCH = 1.6
_SIDES, _ROUGH, _FINE = 120, 16, 12  # How many are kept: single sides, lattices of each kind, and lattices in the end.

Score = Callable[[Tensor], Tensor]


@cache
def _shifts(reach: int) -> Tensor:
    """The whole numbers of tiles down and across, up to `reach`; one of each opposite pair."""
    with torch.inference_mode(False):
        steps = torch.arange(-reach, reach + 1.0, device="cpu")
        pairs = torch.cartesian_prod(steps, steps)[len(steps) ** 2 // 2 + 1 :]
        return pairs[pairs.norm(dim=1) < reach + 0.7]


def _summed(correlation: Tensor, shifts: Tensor) -> Tensor:
    return sample(correlation[None], shifts, origin=[side / 2 for side in correlation.shape])[0].sum(-1)


def _agreement(correlation: Tensor, reach: int, lattices: Tensor) -> Tensor:
    return _summed(correlation, combinations(_shifts(reach), lattices))


def _peaks(guesses: Tensor, scores: Tensor, count: int) -> Tensor:
    """The best of a grid of guesses, leaving out those that a neighbour beats."""
    tops = scores.where(F.max_pool2d(scores[None], 3, 1, 1)[0] == scores, -math.inf)
    return guesses.flatten(0, 1)[tops.flatten().topk(count).indices]


def _best(lattices: Tensor, score: Score, count: int) -> Tensor:
    return lattices[score(lattices).topk(min(count, len(lattices))).indices]


def _guesses(correlation: Tensor, shortest: float, longest: float) -> Tensor:
    """Every turned square and every upright oblong is tried. Other shapes are made of pairs of likely sides."""
    score = partial(_agreement, correlation, 3)
    lengths = torch.arange(math.log(shortest), math.log(longest), _STEP, device="cpu").exp()
    angles = torch.arange(0, math.pi, _STEP, device="cpu")
    sides = lengths[:, None, None] * torch.stack([angles.cos(), angles.sin()], 1)

    turned = sides[:, : len(angles) // 2 + 1]
    squares = torch.stack([turned, turned.flip(-1) * sides.new_tensor([-1, 1])], -2)
    stretches = torch.arange(-math.log(_MOST_STRETCH) / 2, math.log(_MOST_STRETCH) / 2, _STEP / 2, device="cpu").exp()
    oblongs = torch.diag_embed(lengths[:, None, None] * torch.stack([stretches, 1 / stretches], 1))

    sides = torch.cat([sides / _MOST_STRETCH**0.5, sides * _MOST_STRETCH**0.5])
    likely = _peaks(sides, _summed(correlation, sides.new_tensor([[1], [2], [3], [4]]) * sides[..., None, :]), _SIDES)
    pairs = likely[torch.triu_indices(_SIDES, _SIDES, 1, device="cpu").T]
    area = (pairs[:, 0, 0] * pairs[:, 1, 1] - pairs[:, 0, 1] * pairs[:, 1, 0]).abs()
    pairs = pairs[pairs.square().sum((1, 2)) < area * (_MOST_STRETCH + 1 / _MOST_STRETCH)]
    grids = (_peaks(grid, score(grid), _ROUGH) for grid in (squares, oblongs))
    return torch.cat([*grids, _best(pairs, score, _ROUGH)])


def _sharpened(lattices: Tensor, score: Score, step: Tensor | float) -> Tensor:
    """Move each of the four numbers towards the top of a parabola through three scores, by a step at most."""
    steps = step * lattices.norm(dim=2).mean(1)[:, None, None]
    moves = torch.eye(4, device="cpu").view(4, 1, 2, 2) * steps
    scores = score(torch.cat([lattices[None], lattices + moves, lattices - moves]))
    here, up, down = scores[0], scores[1:5], scores[5:]
    shares = ((up - down) / (2 * (2 * here - up - down)).clamp(min=1e-12)).clamp(-1, 1)
    return lattices + shares.T.view(-1, 2, 2) * steps


def likely_lattices(spectrum: Spectrum) -> Tensor:
    """[N, 2, 2]. Each stands for eight, since a lattice does not show mirroring or quarter turns."""
    found = []
    correlations = spectrum.autocorrelations([math.sqrt(shortest * longest) for shortest, longest in _PERIODS])
    for correlation, periods in zip(correlations, _PERIODS, strict=True):
        lattices = _guesses(correlation, *periods)
        for reach in (4, 6, 9):
            lattices = _sharpened(lattices, partial(_agreement, correlation, reach), 0.02 / reach)
        found.append(lattices)
    lattices = _best(torch.cat(found), spectrum.prominence, _FINE)
    repeats = math.sqrt(math.prod(spectrum.shape)) / lattices.norm(dim=2).mean(1)[:, None, None]
    for share in (0.03, 0.02):
        lattices = _sharpened(lattices, spectrum.prominence, (share / repeats).clamp(max=0.01))
    return lattices
