"""Reads the low-rank pattern, by a receipt's projections or by those of the original and its base."""

from collections.abc import Sequence

from srdw_fast.marks import chance, codes
from srdw_fast.marks.fingerprint.pattern import MESSAGE, PILOT
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE
from srdw_fast.marks.low_rank import planning, reading
from srdw_fast.protection.readers.interface import Case, Found
from srdw_fast.protection.report import Report, convinces
from srdw_fast.stored.low_rank import Projection

MARK = "low-rank pattern"
_FAINTEST = -4  # log10 of the pilot's bound; the copy code is stronger, and may name a licensee before that convinces


def shows_in(report: Report) -> bool:
    """Whether the pattern of this very model is there. Another model's has other bins, even under the same key."""
    return any(one.mark == MARK and one.log10_p < _FAINTEST for one in report.evidence)


def read(case: Case) -> Found | None:
    if not (projections := _projections(case)):
        return None
    sums, found = reading.read(case.entries, case.key, projections)
    score, log10_p = chance.correlation(sums[PILOT], codes.pilot(case.key, "fingerprint"))
    held = codes.decode(case.key, sums[MESSAGE]) if convinces(log10_p) else None
    return Found(log10_p, f"z = {score:z.1f} over {found:,} of {len(projections):,} updates", held, sums)


def _projections(case: Case) -> Sequence[Projection]:
    """One set is read, and no code has a say in which. The receipt's serve unless they lack a base that is at hand."""
    stored = next((one.projections for one in case.references if one.projections), ())
    original = next((one.original for one in case.references if one.original), None)
    if original and (not stored or (case.base and not any(one.bases for one in stored))):
        return planning.plan(original, case.base or (), case.key, MAX_CHANGE).projections
    return stored
