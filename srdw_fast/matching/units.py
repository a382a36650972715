"""Matches the units of two matrices by their signs, which no rescaling changes."""

import math
from dataclasses import dataclass

import numpy as np

from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import ALL, Selection, to_matrix

MIN_SIDE = 8
_PROBES, _PROBE_SIGNS = 32, 192  # units tried before all are matched, and the signs compared for each
_SIGNS = 1024
_CLEAR_LEAD = 0.25
_ROUNDS = 3
_CHUNK = 256


@dataclass(frozen=True, eq=False)
class Order:
    """The original's unit i is the suspect's unit indices[i], times signs[i]."""

    indices: np.ndarray
    signs: np.ndarray

    @classmethod
    def kept(cls, length: int) -> "Order":
        return cls(np.arange(length), np.ones(length, np.float32))

    @property
    def is_kept(self) -> bool:
        return bool((self.indices[1:] > self.indices[:-1]).all())

    @property
    def moved(self) -> bool:
        return bool((self.indices != np.arange(len(self.indices))).mean() > 0.1)

    def widened(self, width: int) -> "Order":
        """For a side on which each unit has `width` consecutive places, as a convolution's inputs do."""
        return Order((self.indices[:, None] * width + np.arange(width)).ravel(), np.repeat(self.signs, width))


class Pair:
    """Two matrices whose order along one axis is known. Along the other they have units of `width` places each."""

    def __init__(self, ours: Entry, theirs: tuple[Entry, bool], axis: int, known: Order, width: int) -> None:
        self._ours, self._axis, self._theirs, self._their_axis = ours, axis, theirs[0], axis ^ theirs[1]
        self._known, self._width, self._count = known, width, ours.matrix[1 - axis] // width

    def clarity(self) -> float:
        """How far a few units' best correlations stand above their second best, as a share of what is possible."""
        if self._count < MIN_SIDE:
            return 0.0
        own, other = self._samples(_PROBE_SIGNS * math.isqrt(self._width))  # a kernel's weights are alike
        strongest = np.argsort(-np.abs(own).sum(1))[: max(self._count // 2, MIN_SIDE)]  # dead units keep no signs
        probes = np.abs(_unit_signs(own[strongest[:: -(-len(strongest) // _PROBES)]]) @ _unit_signs(other).T)
        second, best = np.median(np.partition(probes, -2, axis=1)[:, -2:], axis=0)
        return float((best - second) / (1.05 - second))

    def matched(self) -> Order:
        """A few signs settle the units that have one clear partner. More are compared only for the rest."""
        count, few = self._count, _PROBE_SIGNS * math.isqrt(self._width)
        indices, signs = np.empty(count, np.int64), np.ones(count, np.float32)
        left, free = np.arange(count), np.arange(count)
        for length, least_lead, rounds in ((few, _CLEAR_LEAD, 1), (_SIGNS, 0, _ROUNDS)):
            if len(left):
                own, other = map(_unit_signs, self._samples(length))
            while len(left) and (rounds := rounds - 1) >= 0:
                # Each partner goes to the unit that fits it best; the others choose again.
                partners = other[free].T
                picks = [_best(own[left[at : at + _CHUNK]] @ partners) for at in range(0, len(left), _CHUNK)]
                choice, score, lead = (np.concatenate(chunks) for chunks in zip(*picks, strict=True))
                ranked = np.argsort(-np.abs(score), kind="stable")
                winners = ranked[np.unique(choice[ranked], return_index=True)[1]]
                winners = winners[lead[winners] >= least_lead]
                indices[left[winners]] = free[choice[winners]]
                signs[left[winners]] = np.where(score[winners] < 0, -1, 1)
                left, free = np.delete(left, winners), np.delete(free, choice[winners])
        indices[left] = free
        return Order(indices, signs)

    def _samples(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        places = len(self._known.indices)
        at = np.linspace(0, places - 1, min(places, -(-length // self._width))).astype(np.int64)
        theirs = across(self._theirs, self._their_axis, self._known.indices[at]) * self._known.signs[at]
        return across(self._ours, self._axis, at).reshape(self._count, -1), theirs.reshape(self._count, -1)


def across(entry: Entry, axis: int, places: Selection) -> np.ndarray:
    """Those places along the axis, as columns."""
    return to_matrix(entry, ALL, places) if axis else to_matrix(entry, places).T


def signs_of(values: np.ndarray) -> np.ndarray:
    return (values > 0).view(np.int8) - (values < 0).view(np.int8)


def _best(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In each row: where the score of greatest magnitude lies, that score, and its lead over the next."""
    rows, magnitudes = np.arange(len(scores)), np.abs(scores)
    choice = magnitudes.argmax(1)
    score, magnitudes[rows, choice] = scores[rows, choice], 0
    return choice, score, np.abs(score) - magnitudes.max(1)


def _unit_signs(values: np.ndarray) -> np.ndarray:
    signs = signs_of(values).astype(np.float32)
    signs /= np.sqrt(np.maximum(np.einsum("ij,ij->i", signs, signs), 1))[:, None]
    return signs
