"""Places sketched matrices in a suspect's: renamed, reordered, transposed, split, fused, extended or cut down."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.matching.sketches import patches
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.stored.sketch import PATCH, Point, Sketch, anchors

# A patch's score is its rows' mean squared cosine with the sketch: 0.64 if unchanged, 0.3 after 80% pruning, and
# 0.02 for a stranger, or up to 0.1 among convolutions, whose neighbouring weights are alike.
_MIN_SCORE = 0.17
_MIN_ROWS, _MIN_NONZERO = 4, 4
_MAX_PIECES = 3  # how many matrices of one size may lie before or after one in a fused matrix
_BATCH = 2048


@dataclass(frozen=True)
class Piece:
    """Some or all of an original matrix, found in a suspect's matrix or in its transpose."""

    source: Entry
    transposed: bool
    rows: range  # of the original
    columns: range
    shift: Point  # added to a place in the original, it gives the place in the source

    @property
    def count(self) -> int:
        return len(self.rows) * len(self.columns)

    def how(self, shape: tuple[int, int]) -> str:
        ways = {
            "transposed": self.transposed,
            "part of the original": self.count < shape[0] * shape[1],
            "inside a larger tensor": self.count < self.source.count,
        }
        return ", ".join(way for way, holds in ways.items() if holds) or "whole"


def place(suspects: Sequence[Entry], sketches: Mapping[int, Sketch]) -> dict[int, list[Piece]]:
    """First by each suspect's corner; what is still missing is then sought inside larger matrices."""
    found: dict[int, list[Piece]] = {}
    views = [(entry, transposed) for entry in suspects for transposed in (False, True)]
    _search([(*view, [(0, 0)]) for view in views], sketches, found)
    missing = {number: sketch for number, sketch in sketches.items() if number not in found}
    shapes = {sketch.shape for sketch in missing.values()}
    _search([(*view, _inner_points(_shape(*view), shapes)) for view in views], missing, found)
    return found


def assemble(shape: tuple[int, int], pieces: Sequence[Piece]) -> np.ndarray:
    """The original's shape, with zeros where nothing was found."""
    matrix = np.zeros(shape, np.float32)
    for piece in reversed(pieces):
        source = to_matrix(piece.source).T if piece.transposed else to_matrix(piece.source)
        (down, right), rows, columns = piece.shift, piece.rows, piece.columns
        block = source[rows.start + down : rows.stop + down, columns.start + right : columns.stop + right]
        matrix[rows.start : rows.stop, columns.start : columns.stop] = block
    return matrix


def _search(
    views: Sequence[tuple[Entry, bool, list[Point]]], sketches: Mapping[int, Sketch], found: dict[int, list[Piece]]
) -> None:
    targets = [(number, anchor) for number, sketch in sketches.items() for anchor in anchors(sketch.shape)]
    views = [view for view in views if view[2]]
    if not targets or not views:
        return
    signs = _unit_rows(np.concatenate([sketch.patches() for sketch in sketches.values()])).transpose(1, 0, 2)
    best: dict[int, tuple[float, Entry, bool, Point]] = {}
    for start in range(0, len(views), _BATCH):
        batch = views[start : start + _BATCH]
        places = [(entry, transposed, point) for entry, transposed, points in batch for point in points]
        values = _unit_rows(np.concatenate([patches(entry, points, flipped) for entry, flipped, points in batch]))
        scores = sum(np.square(signs[row] @ values[:, row].T) for row in range(PATCH[0]))
        scores = scores / np.maximum(values.any(2).sum(1), _MIN_ROWS)
        for target, at in enumerate(scores.argmax(1).tolist()):
            if scores[target, at] > (best[target][0] if target in best else _MIN_SCORE):
                best[target] = (scores[target, at], *places[at])
    for target, (_, entry, transposed, point) in sorted(best.items(), key=lambda item: -item[1][0]):
        number, anchor = targets[target]
        if not any(anchor[0] in piece.rows and anchor[1] in piece.columns for piece in found.get(number, ())):
            shift = (point[0] - anchor[0], point[1] - anchor[1])
            extents = zip(shift, sketches[number].shape, _shape(entry, transposed), strict=True)
            rows, columns = (range(max(0, -by), min(own, other - by)) for by, own, other in extents)
            found.setdefault(number, []).append(Piece(entry, transposed, rows, columns, shift))


def _inner_points(shape: tuple[int, int], wanted: set[tuple[int, int]]) -> list[Point]:
    points: set[Point] = set()
    for axis in (0, 1):
        for size in {other[axis] for other in wanted if other[1 - axis] == shape[1 - axis]}:
            offsets = (at for n in range(1, _MAX_PIECES + 1) for at in (n * size, shape[axis] - n * size))
            points.update((0, at) if axis else (at, 0) for at in offsets if 0 < at <= shape[axis] - size)
    return sorted(points)


def _shape(entry: Entry, transposed: bool) -> tuple[int, int]:
    return entry.matrix[::-1] if transposed else entry.matrix


def _unit_rows(values: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.square(values).sum(2, keepdims=True))
    usable = np.count_nonzero(values, axis=2, keepdims=True) >= _MIN_NONZERO
    return np.divide(values, norms, out=np.zeros_like(values), where=usable).astype(np.float32)
