"""Fits the basis in which a suspect holds a matrix whose units, along its longer side, have kept their order.

With n units of d weights each, the fit takes d / n of any mark with it. So only clearly oblong matrices are fitted.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.matching.sheets import Face, Sheet, faces_of, spread

MAX_DIMENSIONS = 16384
_MIN_ASPECT = 1.25
_SAMPLED = 96  # units, whose angles with one another outlast a change of basis
_MIN_LIKENESS = 0.15  # the correlation of those angles; between strangers it is about 0.02
_MAX_UNEXPLAINED = 0.3  # of the suspect's energy, after allowing for what the fit explains by chance
_RIDGE, _DAMPING = 1e-6, 0.05


@dataclass(frozen=True)
class Fit:
    """theirs = ours @ basis + rest, with a row for each unit. Both are scaled to a largest magnitude of 1."""

    ours: np.ndarray
    basis: np.ndarray
    rest: np.ndarray

    @property
    def kept(self) -> float:
        """The share of a mark that is left in `rest`."""
        return 1 - self.ours.shape[1] / len(self.ours)

    def inverse(self) -> np.ndarray:
        """Back to the original's basis. Directions that were all but scaled away hold only noise, and are damped."""
        basis = self.basis.astype(np.float64)
        gram = basis.T @ basis
        typical = np.median(np.einsum("ij,ij->i", basis, basis)) + _RIDGE * gram.diagonal().mean()
        return np.linalg.solve(gram + _DAMPING * typical * np.eye(len(gram)), basis.T).astype(np.float32)


def oblong(sheets: Iterable[Sheet], aspect: float = _MIN_ASPECT) -> list[Face]:
    """The faces with enough units, for their number of weights, to fit a basis from."""
    return [face for face in faces_of(sheets) if face.breadth <= min(face.length / aspect, MAX_DIMENSIONS)]


def likely_pairs(ours: Sequence[Face], theirs: Sequence[Face]) -> list[tuple[Face, Face]]:
    """For each of our faces the likest of theirs, if any is alike. The likest pairs come first."""
    groups = defaultdict[int, tuple[list[Face], list[Face]]](lambda: ([], []))
    for side, faces in enumerate((ours, theirs)):
        for face in faces:
            groups[face.length][side].append(face)
    pairs = []
    for length, (own, other) in groups.items():
        if own and other:
            scores = _angles(own, length) @ _angles(other, length).T
            pairs += [(row.max(), face, other[row.argmax()]) for face, row in zip(own, scores, strict=True)]
    return [(own, other) for score, own, other in sorted(pairs, key=lambda pair: -pair[0]) if score > _MIN_LIKENESS]


def are_alike(ours: Face, theirs: Face) -> bool:
    """By the units that both have, counted from the first."""
    own, other = _angles([ours, theirs], min(ours.length, theirs.length))
    return bool(own @ other > _MIN_LIKENESS)


def fit(ours: np.ndarray, theirs: np.ndarray) -> Fit | None:
    """By least squares, so the basis may rotate, rescale, centre and drop directions. None if it fits badly."""
    if not (ours.any() and theirs.any()):
        return None
    ours, theirs = (values / np.abs(values).max() for values in (ours, theirs))
    gram = (ours.T @ ours).astype(np.float64)
    gram[np.diag_indices_from(gram)] += _RIDGE * gram.diagonal().mean()
    basis = np.linalg.solve(gram, ours.T @ theirs).astype(np.float32)
    found = Fit(ours, basis, theirs - ours @ basis)
    unexplained, energy = (np.einsum("ij,ij->i", values, values).sum() for values in (found.rest, theirs))
    return found if unexplained < _MAX_UNEXPLAINED * found.kept * energy else None


def _angles(faces: Sequence[Face], length: int) -> np.ndarray:
    """For each face, the cosines between some of its units, less what all of a unit's share, as a row of length 1."""
    places, rows = spread(length, _SAMPLED), []
    above = np.triu_indices(len(places), 1)
    for face in faces:
        sample = face.at(places).astype(np.float64)
        sample /= np.linalg.norm(sample, axis=0) + 1e-300
        sample -= sample.mean(1, keepdims=True)
        cosines = (sample.T @ sample)[above]
        cosines -= cosines.mean()
        rows.append(cosines / (np.linalg.norm(cosines) or 1))
    return np.array(rows, np.float32)
