"""Reads the low-rank pattern, by a receipt's projections or by those of the original and its base."""

from collections.abc import Iterator, Sequence

import numpy as np

from srdw_fast.marks import chance, codes
from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.marks.fingerprint.pattern import MESSAGE, PILOT
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE
from srdw_fast.marks.low_rank import pattern, planning, reading, updates
from srdw_fast.matching import locators
from srdw_fast.matching.locators.interface import Search
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.readers.interface import Case, Found
from srdw_fast.protection.recognition import Reference
from srdw_fast.protection.report import Report, convinces
from srdw_fast.stored.low_rank import Projection

MARK = "low-rank pattern"
_FAINTEST = -4  # log10 of the pilot's bound; the copy code is stronger, and may name a licensee before that convinces


def shows_in(report: Report) -> bool:
    """Whether the pattern of this very model is there. Another model's has other bins, even under the same key."""
    return any(one.mark == MARK and one.log10_p < _FAINTEST for one in report.evidence)


def read(case: Case) -> Found | None:
    """There is one reading, and no code has a say in how it is made."""
    if not (projections := _projections(case)):
        return None
    found = reading.residuals(case.entries, projections)
    for entry in _undisguised(case) if 2 * len(found) < len(projections) else ():
        found |= reading.residuals([entry], [one for one in projections if one.slot not in found])
    sums = pattern.binned(case.key, found)
    score, log10_p = chance.correlation(sums[PILOT], codes.pilot(case.key, "fingerprint"))
    held = codes.decode(case.key, sums[MESSAGE]) if convinces(log10_p) else None
    return Found(log10_p, f"z = {score:z.1f} over {len(found):,} of {len(projections):,} updates", held, sums)


def _projections(case: Case) -> Sequence[Projection]:
    """The receipt's, unless they lack a base that is at hand."""
    stored = next((one.projections for one in case.references if one.projections), ())
    original = next((one.original for one in case.references if one.original), None)
    if original and (not stored or (case.base and not any(one.bases for one in stored))):
        return planning.plan(original, case.base or (), case.key, MAX_CHANGE).projections
    return stored


def _undisguised(case: Case) -> Iterator[Entry]:
    """The suspect's matrices as they lay in the original or, if that is an adapter, in its base."""
    reference = next((one for one in case.references if one.original and not updates.pairs(one.original)), None)
    if not (reference := reference or (Reference.of_original(case.base, case.key) if case.base else None)):
        return
    large = [entry for entry in case.entries if is_large(entry)]
    for found in locators.matrices(Search(case.entries, large, wanted=reference.matrices, original=reference.original)):
        if isinstance(matrix := found.values, np.ndarray):
            matrix = Entry.of_array("found", "float32", matrix.shape, 4, np.ascontiguousarray(matrix, np.float32))
        yield matrix
