"""The step that needs the key: from measured waves to the word that explains them best."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from srdw_fast.hidden.keyed.pattern import BANDS, PERIOD, WAVES, Layout, tiles_of

TURNS = np.array([turn for a in (1, -1) for b in (1, -1) for turn in ([[a, 0], [0, b]], [[0, a], [b, 0]])])
"""The eight ways in which a tile can lie on its lattice, the upright one first."""

_NUMBERS = {(down, across): number for number, (down, across) in enumerate([*WAVES.tolist(), *(-WAVES).tolist()])}
_TURNED = np.array([[_NUMBERS[tuple(wave)] for wave in (WAVES @ turn).tolist()] for turn in TURNS])
_ANGLES = 2 * math.pi / PERIOD * WAVES
_DECODED = 4
_LOUDEST = 3.0  # Times the RMS. A louder wave belongs to the picture.


@dataclass(frozen=True)
class Match:
    word: np.ndarray  # the 64 enciphered bits
    fit: float  # how well the word explains the waves, like a z-score; the best word reaches about 10 by chance
    agreement: float  # the share of the measured chips, by weight, that have the word's signs
    lattice: int  # which of the candidates
    turn: int  # which of TURNS


def _limited(waves: np.ndarray) -> np.ndarray:
    """Each row with unit power, and with its loudest waves turned down."""
    sizes = np.abs(waves) + 1e-20
    limited = np.minimum(sizes, _LOUDEST * np.sqrt(np.square(sizes, dtype=float).mean(1, keepdims=True)))
    return (waves / sizes * limited / np.linalg.norm(limited, axis=1, keepdims=True)).astype(np.complex64)


def _aligned(waves: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Moved, by less than a pixel, to where they agree best with the expected ones: one step of Newton's method."""
    products = waves * expected.conj()
    curvature = np.maximum(products.real @ np.square(_ANGLES), 1e-9)
    moved: np.ndarray = waves * np.exp(-1j * _ANGLES @ np.clip(products.imag @ _ANGLES / curvature, -0.7, 0.7))
    return moved


def _fit(products: np.ndarray) -> float:
    """From the measured chips times the word's. Each band has its own gain and noise, as handling erases some."""
    counts = np.count_nonzero(products, axis=1)
    explained = np.square(products.sum(1).clip(0)) / (counts * np.square(products).sum(1) + 1e-30)
    return math.sqrt(abs(counts @ np.log1p(-0.99 * explained)))


def _match(layout: Layout, waves: np.ndarray, lattice: int = 0, turn: int = 0) -> Match:
    word = layout.likeliest_word(waves)
    products = waves.astype(np.complex64).view(np.float32) * layout.waves(word).view(np.float32)
    agreement = 0.5 + float(products.sum()) / max(2 * float(np.abs(products).sum()), 1e-9)
    return Match(word, _fit(products.reshape(BANDS, -1).astype(float)), agreement, lattice, turn)


def match_in_place(layout: Layout, waves: np.ndarray) -> Match:
    """For the waves, [400], of a tile that has not moved."""
    return _match(layout, _limited(waves[None])[0])


def best_match(layout: Layout, candidates: np.ndarray) -> Match:
    """For the waves of some lattices, [N, 400]. The pilot picks a few turns and places, and those are decoded."""
    waves = _limited(candidates)
    turned = np.concatenate([waves, waves.conj()], 1)[:, _TURNED].reshape(-1, len(WAVES))
    heights, places = tiles_of(torch.from_numpy(turned * layout.pilot.conj())).flatten(1).max(1)
    matches = []
    for index in heights.topk(_DECODED).indices.tolist():
        moved = turned[index] * np.exp(1j * _ANGLES @ divmod(int(places[index]), PERIOD))
        matches.append(_match(layout, _aligned(moved, layout.pilot), *divmod(index, len(TURNS))))
    return max(matches, key=lambda match: match.fit)
