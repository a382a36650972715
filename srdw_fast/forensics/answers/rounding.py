"""How a quantiser rounds the copies, worked out from how it rounded the original. Nothing here knows a key.

The mark moves a weight by far less than a step of a coarse quantiser. So most weights round as the original's do, and
their error is known. The others lay near the middle of a step and may jump across it: they bear all that is left of
the mark.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from srdw_fast import progress
from srdw_fast.errors import InputError
from srdw_fast.forensics.answers.arrangement import Arrangement
from srdw_fast.forensics.examining import parts_of
from srdw_fast.marks.bearers.choosing import is_large, is_matrix
from srdw_fast.matching import locators
from srdw_fast.matching.locators.interface import Search
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.dequantising import dequantised
from srdw_fast.protection.recognition import sketched
from srdw_fast.stored.plan import Slot

_RUN = 32  # weights of a row that share a step, in the finest of the usual formats
_STEP = 2 * (_RUN + 1) / _RUN  # in units of a run's largest error
_MOVE = 0.01  # of the largest matrices' weights, against their steps: the default mark moves the scales too
_SHARED_MOVE = 0.25  # the part of that which does not shrink with the weight, as a share of the run's mean square
_SLAB = 1 << 17  # weights that are worked on at a time, so that they stay in the cache


@dataclass(frozen=True)
class Rounding:
    """For each weight of one tensor, in bfloat16."""

    error: Tensor  # that is expected in a copy
    slope: Tensor  # how far the rounded weight is expected to follow the mark: 1 on average


def roundings(tensors: Mapping[str, Tensor], arrangement: Arrangement, quantised: Any) -> dict[int, Rounding]:
    """By the id of each tensor that is found, by content, in the `quantised` original."""
    ours = [entry for entry in Weights(dict(tensors)).read() if is_matrix(entry)]
    wanted, found = sketched(ours, dict.fromkeys(range(len(ours)), Slot(0, 0))), {}
    heaviest = max(slot.weight for slot in arrangement.values())
    moves = {id(tensors[place.tensor]): _MOVE * slot.weight / heaviest for place, slot in arrangement.items()}
    theirs = [entry for part in parts_of(quantised).values() for entry in dequantised(part)]
    with progress.steps("match the quantised original", len(ours), "matrix") as step:
        for located in locators.matrices(Search(theirs, list(filter(is_large, theirs)), wanted=wanted)):
            step(name := ours[located.number].name)
            values, tensor = located.values, tensors[name]
            rounded = torch.tensor(to_matrix(values) if isinstance(values, Entry) else values).to(tensor)
            if located.share == 1 and not rounded.view_as(tensor).equal(tensor):
                found[id(tensor)] = _rounding(tensor.detach(), rounded, moves.get(id(tensor), 0.0))
    if not found:
        raise InputError("the quantised original holds no rounded form of any of the original's matrices")
    return found


def _rounding(tensor: Tensor, rounded: Tensor, move: float) -> Rounding:
    run = rounded.shape[1] if rounded.shape[1] % _RUN else _RUN
    slabs = (one.view(-1, run).split(max(1, _SLAB // run)) for one in (tensor, rounded))
    halves = zip(*(_expected(ours, theirs, move) for ours, theirs in zip(*slabs, strict=True)), strict=True)
    return Rounding(*(torch.cat(half).view_as(tensor) for half in halves))


def _expected(weights: Tensor, rounded: Tensor, move: float) -> tuple[Tensor, Tensor]:
    """A weight is taken to move by a bell-shaped amount, across the nearest border above or below it at most."""
    rest, squares = weights - rounded, weights.square()
    step = (_STEP * rest.abs().amax(1, keepdim=True)).clamp_min(1e-30)
    spread = (move * (squares + _SHARED_MOVE * squares.mean(1, keepdim=True)).sqrt() / step).clamp(1e-3, 0.5)
    borders = (torch.stack([rest, -rest]) / step - 0.5).div_(spread).clamp_min_(-6)
    up, down = torch.special.ndtr(borders)
    slope = (-borders.square() / 2).exp().sum(0) / (spread * math.sqrt(2 * math.pi))
    # Half of it is kept even, for the quantisers that search for their scales, and whose borders therefore move.
    return (step * (up - down) - rest).bfloat16(), ((slope + 1) / 2).bfloat16()
