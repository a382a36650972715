"""Finds matrices that were reordered, transposed, split, fused, extended or cut down. A receipt is enough."""

from collections.abc import Iterator

from srdw_fast.matching import placement
from srdw_fast.matching.locators.interface import Located, Matrix, Search


def locate(search: Search) -> Iterator[Located]:
    original, sketches = search.original, {number: known.sketch for number, known in search.wanted.items()}
    placed = placement.place([entry for entry in search.large if min(entry.matrix) > 1], sketches)
    for number, pieces in sorted(placed.items()):
        shape = sketches[number].shape
        sources = tuple((piece.source.name, piece.how(shape)) for piece in pieces)
        untouched = sources[0][1] == "whole"
        own: Matrix | None = original[number] if original else None
        if original and not untouched:
            same = [placement.Piece(original[number], False, piece.rows, piece.columns, (0, 0)) for piece in pieces]
            own = placement.assemble(shape, same)
        share = min(1.0, sum(piece.count for piece in pieces) / (shape[0] * shape[1]))
        yield Located(number, pieces[0].source if untouched else placement.assemble(shape, pieces), own, share, sources)
