"""Undoes one rotation of the whole residual stream, as in QuaRot and SpinQuant. It needs the original.

The rotation is fitted from the embedding alone, so it takes nothing of the other matrices' mark. Folded norms then
remain as scales, and the units of each layer may have been permuted or cut as well.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from srdw_fast.matching import alignment, bases
from srdw_fast.matching.locators.interface import Located, Search
from srdw_fast.matching.rebuilding import rebuilt
from srdw_fast.matching.sheets import Face, faces_of, sheets_of, spread

_MIN_ASPECT, _ENOUGH = 2, 16  # words for each dimension
_TABLES = 2  # an embedding and a head


def locate(search: Search) -> Iterator[Located]:
    if not (search.wanted and (original := search.original)):
        return
    sheets = sheets_of(search.unclaimed)
    ours, theirs = (_tables(bases.oblong(side, _MIN_ASPECT)) for side in (sheets_of(original), sheets))
    if not (fits := [found for own in ours for other in theirs if (found := _rotation(own, other))]):
        return
    rotation = max(fits, key=lambda found: found[0])[1]
    faces = [face for face in faces_of(sheets) if face.length == len(rotation)]
    turned = [replace(face.sheet, rotation=rotation, rotated_axis=face.axis) for face in faces]
    for number, alignments in alignment.align(turned, dict(enumerate(original)), search.wanted, len(rotation)).items():
        yield Located(number, *rebuilt(original[number], alignments))


def _tables(faces: list[Face]) -> list[Face]:
    return sorted(faces, key=lambda face: -face.length)[:_TABLES]


def _rotation(ours: Face, theirs: Face) -> tuple[float, np.ndarray] | None:
    """How near the basis is to a pure rotation, which it is not if a norm was folded in, and its rotation's inverse."""
    if ours.breadth != theirs.breadth or not bases.are_alike(ours, theirs):
        return None
    places = spread(min(ours.length, theirs.length), _ENOUGH * ours.breadth)
    if not (found := bases.fit(ours.at(places).T, theirs.at(places).T)):
        return None
    left, scales, right = np.linalg.svd(found.basis)
    return float(scales.mean() / scales.max()), np.ascontiguousarray((left @ right).T)
