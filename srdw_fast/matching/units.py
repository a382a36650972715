"""Matches the units of two matrices, of which either may have more, by profiles that rescaling hardly changes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.matching.sheets import Face, spread

_PROBES, _MIN_VOTES = 24, 4  # units that are tried before all are matched, and how many of them must find a partner
_FEW, _MANY = 128, 1024  # the places compared for each unit: at first, and for those that are still in doubt
_CLEAR_LEAD = 0.3
_FLUKES, _MIN_COSINE, _GOOD_COSINE = 0.02, 0.3, 0.5  # _FLUKES is the chance that a stranger finds a partner
_ROUNDS = 3
_CHUNK = 256
_TINY = np.float32(1e-30)


@dataclass(frozen=True, eq=False)
class Order:
    """The original's unit ours[i] is the suspect's unit theirs[i], times signs[i]. `ours` increases."""

    ours: np.ndarray
    theirs: np.ndarray
    signs: np.ndarray
    lengths: tuple[int, int]  # of the original's side and the suspect's

    @classmethod
    def kept(cls, ours: int, theirs: int) -> "Order":
        places = np.arange(min(ours, theirs))
        return cls(places, places, np.ones(len(places), np.float32), (ours, theirs))

    def __len__(self) -> int:
        return len(self.ours)

    @property
    def moved(self) -> bool:
        return bool((self.theirs != np.sort(self.theirs)).mean() > 0.5)

    def widened(self, width: int) -> "Order":
        """For a side on which each unit has `width` consecutive places, as a convolution's inputs do."""
        ours, theirs = ((units[:, None] * width + np.arange(width)).ravel() for units in (self.ours, self.theirs))
        return Order(ours, theirs, np.repeat(self.signs, width), (self.lengths[0] * width, self.lengths[1] * width))

    def adds_to(self, other: "Order") -> bool:
        """Whether it says much that the other does not."""
        if self.lengths != other.lengths:
            return True
        said = np.zeros(self.lengths[0])
        said[other.ours] = (other.theirs + 1.0) * other.signs
        return bool((said[self.ours] != (self.theirs + 1.0) * self.signs).mean() > 0.1)


def partners(
    ours: Sequence[Face], theirs: Sequence[Face], known: Order, width: int
) -> Iterator[tuple[Face, Face, float]]:
    """Each of our faces and theirs that have units in common, and the share of theirs that seem to be ours.

    A unit has `width` places. It counts only for the face that fits it best: in a trained MLP, the second matrix's
    transpose resembles the first.
    """
    at = _places(known, width, _FEW)
    profiles = (_profiles(face.at(known.theirs[at]) * known.signs[at], width) for face in theirs)
    alive = (units[units.any(1)] for units in profiles)
    chosen = [units[spread(len(units), _PROBES)] for units in alive]
    probes, owners = np.concatenate(chosen), np.arange(len(theirs)).repeat([len(units) for units in chosen])
    best, votes = np.zeros(len(probes), np.float32), np.full(len(probes), -1)
    for number, face in enumerate(ours if len(probes) else ()):
        units = _profiles(face.at(known.ours[at]), width)
        _, score, lead = _best(probes, units)
        score = np.abs(score)
        clear = (lead > _CLEAR_LEAD) & (score > _least_cosine(*units.shape))
        votes, best = np.where(score > best, np.where(clear, number, -1), votes), np.maximum(score, best)
    ballots, counts = np.unique(np.stack([votes, owners])[:, votes >= 0], axis=1, return_counts=True)
    for (number, owner), count in zip(ballots.T.tolist(), counts.tolist(), strict=True):
        if count >= _MIN_VOTES:
            yield ours[number], theirs[owner], count / len(chosen[owner])


def matched(ours: Face, theirs: Face, known: Order, width: int, guess: Order | None = None) -> Order:
    """The units that have a partner. Those of a `guess` that fit are kept, and only the others are sought."""
    lengths = ours.breadth // width, theirs.breadth // width
    found, signs = np.full(lengths[0], -1), np.ones(lengths[0], np.float32)
    left, free = np.arange(lengths[0]), np.arange(lengths[1])
    # A few places settle the units that have one clear partner. More are compared only for the rest.
    for count, least_lead, rounds in ((_FEW, _CLEAR_LEAD, 1), (_MANY, 0, _ROUNDS)):
        if not (len(left) and len(free)):
            break
        at = _places(known, width, count)
        own = _profiles(ours.at(known.ours[at]), width)
        other = _profiles(theirs.at(known.theirs[at]) * known.signs[at], width)
        least = _least_cosine(*own.shape)
        if guess and count == _FEW:
            score = np.einsum("ij,ij->i", own[guess.ours], other[guess.theirs])
            good = np.abs(score) > max(least, _GOOD_COSINE)
            found[guess.ours[good]], signs[guess.ours[good]] = guess.theirs[good], np.sign(score[good])
            left, free = np.delete(left, guess.ours[good]), np.delete(free, guess.theirs[good])
        asking = left
        while len(asking) and len(free) and (rounds := rounds - 1) >= 0:
            # Each partner goes to the unit that fits it best; the others choose again.
            choice, score, lead = _best(own[asking], other[free])
            ranked = np.argsort(-np.abs(score), kind="stable")
            winners, hopeful = ranked[np.unique(choice[ranked], return_index=True)[1]], np.abs(score) > least
            winners = winners[hopeful[winners] & (lead[winners] >= least_lead)]
            found[asking[winners]], signs[asking[winners]] = free[choice[winners]], np.sign(score[winners])
            asking, free = asking[hopeful & (found[asking] < 0)], np.delete(free, choice[winners])
        left = np.flatnonzero(found < 0)
    paired = np.flatnonzero(found >= 0)
    return Order(paired, found[paired], signs[paired], lengths)


def _places(known: Order, width: int, count: int) -> np.ndarray:
    return spread(len(known), -(-count // math.isqrt(width)))  # a kernel's weights are alike, so they count for less


def _profiles(values: np.ndarray, width: int) -> np.ndarray:
    """A row of length 1 for each unit: its signs, times the roots of its magnitudes once all scales are evened out."""
    values = np.ascontiguousarray(values).reshape(len(values) // width, -1)
    roots = np.sqrt(np.abs(values))
    rows = 1 / (roots.sum(1) + _TINY)
    roots *= 1 / (np.einsum("ij,i->j", roots, rows) + _TINY)
    roots *= 1 / (np.sqrt(np.einsum("ij,ij->i", roots, roots))[:, None] + _TINY)
    return np.copysign(roots, values, out=roots)


def _least_cosine(candidates: int, places: int) -> float:
    """About what a random direction reaches with one of so many others, once in 1 / _FLUKES times."""
    return max(_MIN_COSINE, math.sqrt(1 - (_FLUKES / candidates) ** (2 / max(places - 1, 1))))


def _best(units: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each unit: its likest other, their cosine, and its lead over the next as a share of what is possible."""
    choices, seconds = [], []
    for start in range(0, len(units), _CHUNK):
        scores = units[start : start + _CHUNK] @ others.T
        choices.append(np.abs(scores, out=scores).argmax(1))
        scores[np.arange(len(scores)), choices[-1]] = 0
        seconds.append(scores.max(1))
    choice, second = np.concatenate(choices), np.concatenate(seconds)
    score = np.einsum("ij,ij->i", units, others[choice])
    return choice, score, np.maximum(np.abs(score) - second, 0) / (1.05 - second)
