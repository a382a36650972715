"""What marking needs to know of a model that is quantised: packed, or in floats that lie on a grid."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.marks import chance, codes
from srdw_fast.marks.fingerprint import pattern as fingerprint
from srdw_fast.marks.scales import pattern, planning
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.recognition import sketched
from srdw_fast.protection.report import convinces
from srdw_fast.stored.sketch import Known

NO_SCALE_PATTERN = (
    "is quantised, but its scales are too few, or of a kind that cannot be moved: only its unquantised tensors can "
    "name a licensee once it has changed, and a larger max_change may help"
)
NO_ROOM_FOR_SEAL = (
    "this quantised model has no place for the seal: its scales are too few, excluded, or no floats of 16 bits or "
    "more; leave one large tensor, such as the embedding, unquantised"
)
_MARKED_BEFORE = (
    "this quantised model bears this key's fingerprint, which would go on naming the earlier copy: restore it, or "
    "quantise the unmarked original"
)


@dataclass(frozen=True)
class Quantised:
    plan: planning.Plan | None  # None if the scale pattern does not fit
    # For the receipt: sketches of its matrices as they are dequantised, and their fingerprint's bins.
    known: tuple[Sequence[Known], np.ndarray] | None = None


def study_scales(
    ways: Sequence[list[Entry]],
    reading: fingerprint.Reading,
    numbers: Mapping[Entry, int],
    floats: Collection[int],
    key: Key,
    max_change: float,
) -> Quantised | None:
    """None for an ordinary model. `ways` are its arrangements, and `reading` is the fingerprint's of the last."""
    found = None
    for way in ways[:-1] or ways:
        slots = reading.slots if way is ways[-1] else fingerprint.slots(way)
        if not planning.is_quantised(matrices := pattern.in_slots(way, slots)):
            continue
        plan, found = planning.plan(matrices, numbers, floats, key) if max_change else None, Quantised(None)
        if plan := plan and plan.within(max_change):
            unmarked = reading if way is ways[-1] else fingerprint.read(way, key, slots)
            if convinces(chance.correlation(unmarked.sums[fingerprint.PILOT], codes.pilot(key, "fingerprint"))[1]):
                raise InputError(_MARKED_BEFORE)
            return Quantised(plan, (list(sketched(way, slots).values()), unmarked.sums))
    return found
