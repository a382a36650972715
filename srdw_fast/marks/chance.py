"""Upper bounds, as base-10 logarithms, on the chance that a model independent of the key matches it this well."""

import math

import numpy as np

_TILTS = np.geomspace(1 / 16, 16, 17)
_LEAST_EXPONENT = -40  # a lower one changes no float64 sum with 1, and its exponential is slow


def correlation(readings: np.ndarray, code: np.ndarray) -> tuple[float, float]:
    """The z-score of readings against a keyed code of signs, and its bound.

    For any fixed readings r and independent fair signs, Chernoff's bound on a sum of at least S is
    exp(-tS) x the product of cosh(t r), for every t > 0. At t = S / |r|^2 it is already below exp(-z^2 / 2).
    """
    readings = readings.astype(np.float64)
    norm = math.sqrt(np.square(readings).sum())
    score = float((readings * code).sum()) / norm if norm else 0.0
    if score <= 0:
        return score, 0.0
    tilts, sizes = _TILTS * score / norm, np.abs(readings)
    # log cosh x = |x| + log((1 + exp(-2|x|)) / 2), and |x| cancels its term of S where the sign is right.
    bounds = np.log(0.5 + 0.5 * np.exp(np.maximum(np.outer(-2 * tilts, sizes), _LEAST_EXPONENT))).sum(1)
    bounds += tilts * (sizes - readings * code).sum()
    return score, min(0.0, float(bounds.min()) / math.log(10))


def choices(readings: np.ndarray, chosen: np.ndarray) -> float:
    """The bound for the sum of one reading from each row, where the key chooses each of the columns equally often.

    Chernoff's, again: the product over the rows of the mean of exp(t x (reading - chosen reading)), for every t > 0.
    The tilts suit readings whose RMS is about 1.
    """
    gaps = readings.astype(np.float64) - np.take_along_axis(readings, chosen[:, None], 1)
    bounds = (np.logaddexp.reduce(tilt * gaps, 1).sum() for tilt in _TILTS)
    return min(0.0, (float(min(bounds)) - len(gaps) * math.log(gaps.shape[1])) / math.log(10))


def hoeffding(sums: np.ndarray, energy: float) -> np.ndarray:
    """The plainer bound exp(-z^2 / 2), for many codes at once. `energy` is the readings' sum of squares."""
    return -np.square(np.maximum(sums, 0, dtype=np.float64)) / (2 * math.log(10) * (float(energy) or 1))


def coincidences(matches: int, trials: int, bits: int, free: int = 0) -> float:
    """The bound for `matches` of `trials` random words all being right. `free` of them only set what "right" is."""
    if matches <= free:
        return 0.0
    ways = (math.lgamma(trials + 1) - math.lgamma(matches + 1) - math.lgamma(trials - matches + 1)) / math.log(10)
    return min(0.0, ways - (matches - free) * bits * math.log10(2))


def among(log10_p: float, tries: int) -> float:
    """The bound for the best of several tries."""
    return min(0.0, log10_p + math.log10(tries))
