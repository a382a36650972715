"""Reads the scale pattern in cells of each size: from packed weights, or from the floats that were made of them."""

from collections.abc import Iterator

import numpy as np

from srdw_fast.marks import chance, codes
from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.marks.fingerprint.pattern import MESSAGE, PILOT
from srdw_fast.marks.scales import pattern
from srdw_fast.matching import locators
from srdw_fast.matching.locators.interface import Matrix, Search
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.readers.interface import Case, Found
from srdw_fast.protection.recognition import Reference
from srdw_fast.protection.report import convinces

MARK = "scale pattern"


def read(case: Case) -> Found | None:
    """Once the message reads, the other ways can add nothing. They count as tried all the same."""
    if not case.scales:
        return None
    references = [one for one in case.references if one.matrices]
    tries = len(pattern.SIZES) * (1 + sum(3 if one.original else 1 for one in references))
    pilot, best = codes.pilot(case.key, "fingerprint"), None
    for words, found in _readings(case, references):
        for size, sums in found.items():
            score, log10_p = chance.correlation(sums[PILOT], pilot)
            if not best or chance.among(log10_p, tries) < best.log10_p:
                log10_p, cells = chance.among(log10_p, tries), f"cells of {size}" if size else "whole rows"
                held = codes.decode(case.key, sums[MESSAGE]) if convinces(log10_p) else None
                best = Found(log10_p, f"z = {score:z.1f} in {cells}{words}", held, sums)
        if best and best.held:
            break
    return best


def _readings(case: Case, references: list[Reference]) -> Iterator[tuple[str, pattern.Sums]]:
    yield "", pattern.read(pattern.in_slots(case.entries, case.recognition.blind.slots), case.key)
    large = [entry for entry in case.entries if is_large(entry)]
    for reference in references:
        theirs, ours, covered = pattern.read((), case.key), pattern.read((), case.key), 0.0
        for found in locators.matrices(
            Search(case.entries, large, wanted=reference.matrices, original=reference.original)
        ):
            known = reference.matrices[found.number]
            covered += found.share * known.share
            for total, matrix in ((theirs, found.values), (ours, found.own)):
                for size, sums in pattern.read(
                    [(_entry(matrix), known.slot)] if matrix is not None else (), case.key
                ).items():
                    total[size] += sums
        yield ", found by content", theirs
        if reference.original:
            # The pattern cancels the whole original's reading, and each matrix bears its share of that.
            slots = {number: known.slot for number, known in reference.matrices.items()}
            whole = pattern.read(pattern.in_slots(reference.original, slots), case.key)
            share = covered / sum(known.share for known in reference.matrices.values())
            yield ", less the original's", {size: theirs[size] - ours[size] for size in theirs}
            yield ", against the original", {size: theirs[size] - ours[size] + share * whole[size] for size in theirs}


def _entry(matrix: Matrix) -> Entry:
    if isinstance(matrix, Entry):
        return matrix
    return Entry.of_array("found", "float32", matrix.shape, 4, np.ascontiguousarray(matrix, np.float32))
