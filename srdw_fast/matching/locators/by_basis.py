"""Finds matrices that each have a basis of their own, perhaps a smaller one, as in SliceGPT. It needs the original.

That also undoes a rotation where the embedding was replaced. The units must have kept their order.
"""

import math
from collections.abc import Iterator

import numpy as np

from srdw_fast import progress
from srdw_fast.matching import bases
from srdw_fast.matching.locators.interface import Located, Search
from srdw_fast.matching.sheets import Sheet, has_units, sheets_of

_PATIENCE = 6  # fits that may fail in a row


def locate(search: Search) -> Iterator[Located]:
    if not (search.wanted and (original := search.original)):
        return
    numbers = {Sheet(original[number]): number for number in search.wanted if has_units(original[number])}
    pairs, failures = bases.likely_pairs(bases.oblong(numbers), bases.oblong(sheets_of(search.unclaimed))), 0
    with progress.steps("fit bases", len(pairs), "matrix") as step:
        for ours, theirs in pairs:
            step(ours.sheet.entry.name)
            found = bases.fit(ours.at().T, theirs.at().T)
            if (failures := 0 if found else failures + 1) == _PATIENCE:
                return
            if found:
                values, own, share = _undone(found, search.trusted)
                how = f"in a basis of {theirs.breadth:,} dimensions"
                values, own = (values.T, own.T) if ours.axis else (values, own)
                yield Located(numbers[ours.sheet], values, own, share, ((theirs.sheet.entry.name, how),))


def _undone(found: bases.Fit, trusted: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """The suspect and the original in the original's basis, and the share of a mark that tells them apart."""
    inverse = found.inverse()
    share = found.kept * float(np.einsum("ij,ji->", found.basis, inverse)) / len(found.basis)
    if trusted:  # the original stands in for the directions that were dropped, since a reading needs its signs
        return found.ours + found.rest @ inverse, found.ours, share
    # The fit has drawn the two together, so what is left between them is brought back to its full size.
    own = found.ours @ (found.basis @ inverse)
    return own + found.rest @ (inverse / math.sqrt(found.kept)), own, share
