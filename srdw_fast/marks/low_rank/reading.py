"""Reads the low-rank pattern: finds each update in the suspect by its contents, and takes away the original's.

Nothing here knows a code, so the readings are as independent of an innocent's codes as the suspect is.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from srdw_fast import progress
from srdw_fast.marks.low_rank import pattern, updates
from srdw_fast.marks.low_rank.updates import Pair, View
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import ALL
from srdw_fast.stored.low_rank import Projection

_SAMPLE = slice(128)  # the rows by which a matrix is found
_LIKENESS = 0.35  # the least cosine over those rows; by chance it is below 0.1
_LEAST_NOISE = 0.02  # of the update that is left: the rounding of the projections, and the pattern itself


def residuals(entries: Sequence[Entry], projections: Sequence[Projection]) -> dict[int, np.ndarray]:
    """By slot, for each update that is found: what the suspect adds to it along each direction, weighed."""
    found = {}
    with np.errstate(all="ignore"):  # a suspect may hold any values
        for projection, candidates in progress.each(list(_located(entries, projections)), "read the update", "matrix"):
            seen = (_along(source, projection.directions.values, ALL) - base for source, base in candidates)
            if fits := [_fitted(one, projection.update.values) for one in seen if np.isfinite(one).all()]:
                found[projection.slot] = max(fits, key=lambda fit: fit[1])[0]
    return found


def _located(
    entries: Sequence[Entry], projections: Sequence[Projection]
) -> Iterator[tuple[Projection, list[tuple[Pair | View, np.ndarray | float]]]]:
    """For each projection, the likest pair of factors, and the likest matrix with the base to be taken from it."""
    adapters, wanted, matrices = defaultdict(list), defaultdict(list), updates.views(entries)
    for pair in updates.pairs(entries):
        adapters[pair.shape].append(pair)
        adapters[pair.shape[::-1]].append(pair.turned)
    for projection in projections:
        wanted[projection.shape].append(projection)
    for shape, group in wanted.items():
        sources: list[Pair | View] = [*adapters[shape], *matrices.get(shape, ())]
        if not sources:
            continue
        directions = np.concatenate([one.directions.values for one in group])
        samples, top = np.stack([_along(source, directions, _SAMPLE) for source in sources]), 0
        is_pair = np.arange(len(sources)) < len(adapters[shape])
        for projection in group:
            update = projection.update.values
            own, top = samples[:, top : top + len(update)], top + len(update)
            candidates = []
            bases: list[np.ndarray | float] = [0.0, *(base.values for base in projection.bases)]
            for at, base in enumerate(bases):
                cosines = np.where(is_pair == (at == 0), _cosines(own, (update + base)[:, _SAMPLE]), 0)
                if cosines.max() > _LIKENESS:
                    candidates.append((sources[int(cosines.argmax())], base))
            if candidates:
                yield projection, candidates


def _along(source: Pair | View, directions: np.ndarray, rows: slice) -> np.ndarray:
    """Some rows of the matrix, projected on each direction."""
    if isinstance(source, View):
        return (directions.astype(np.float32) @ source.values(rows).T).astype(np.float64)
    second, first = source.factors()
    return directions @ first.T @ second[rows].T


def _cosines(samples: np.ndarray, target: np.ndarray) -> np.ndarray:
    flat = samples.reshape(len(samples), -1)
    return np.nan_to_num(flat @ target.ravel() / (np.linalg.norm(flat, axis=1) * np.linalg.norm(target)), posinf=0)


def _fitted(seen: np.ndarray, update: np.ndarray) -> tuple[np.ndarray, float]:
    """The matched filter's readings, and their worth.

    Scaling, merging and extraction mix the update's directions, and mix the pattern in the same way. The fit finds
    that mixture, so no adapter's scale has to be known. Each direction is then weighed by its signal over its noise.
    """
    mixture = np.linalg.lstsq(update.T, seen.T, rcond=None)[0].T
    explained = mixture @ update
    rest = seen - explained
    variances = np.square(rest).mean(1) + _LEAST_NOISE**2 * np.square(explained).mean()
    if not variances.all():
        return np.zeros_like(seen), 0.0
    gains = mixture * pattern.heights(np.sqrt(np.square(update).mean(1)))
    worth = float((np.square(gains) / variances[:, None]).sum())
    return gains.T @ (rest / variances[:, None]), worth
