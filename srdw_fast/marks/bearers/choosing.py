"""Which tensors can carry marks. Contents decide, because files do not tell parameters from masks and scales."""

from collections.abc import Mapping, Sequence

from srdw_fast.marks.bearers.tables import find_tables
from srdw_fast.ops.survey import Survey, survey
from srdw_fast.ops.tensors.entry import MOST_COLUMNS, Entry

MIN_ELEMENTS = 4096
_MIN_VARIETY = 24  # of 32; masks and coarsely quantised weights show far fewer
_MIN_SIGN_SHARE = 0.01  # scales and variances have one sign

Bearers = dict[int, Survey]


def is_large(entry: Entry) -> bool:
    return entry.count >= MIN_ELEMENTS and entry.is_float


def is_matrix(entry: Entry) -> bool:
    """Whether the rows are long enough to have a scale of their own, and short enough for 32-bit sums."""
    return is_large(entry) and 32 <= entry.matrix[1] <= MOST_COLUMNS


def has_both_signs(found: Survey) -> bool:
    return min(found.negatives, found.count - found.negatives) >= _MIN_SIGN_SHARE * found.count


def find_varied(entries: Sequence[Entry], known: Mapping[Entry, Survey] | None = None) -> Bearers:
    """The large tensors with both signs and many values, by number, largest first. Release 0.2.0 marked all of them."""
    large = sorted((n for n, entry in enumerate(entries) if is_large(entry)), key=lambda n: -entries[n].count)
    surveys = [known[entries[n]] for n in large] if known else survey([entries[number] for number in large])
    return {
        number: found
        for number, found in zip(large, surveys, strict=True)
        if found.variety >= _MIN_VARIETY and has_both_signs(found)
    }


def find_bearers(entries: Sequence[Entry], known: Mapping[Entry, Survey] | None = None) -> Bearers:
    """The tensors that look like trained weights, by number, largest first. `known` has the large ones' surveys."""
    varied = find_varied(entries, known)
    tables = find_tables([entries[number] for number in varied])
    return {number: found for at, (number, found) in enumerate(varied.items()) if at not in tables}
