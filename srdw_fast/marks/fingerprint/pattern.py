"""The fingerprint (SRDW's vector e): a faint keyed pattern over the large matrices, which outlives changes to them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import codes, patches
from srdw_fast.marks.bearers import masks
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, is_matrix
from srdw_fast.marks.bearers.neighbours import Contents, sort_out
from srdw_fast.marks.names import natural
from srdw_fast.marks.patches import Tensors
from srdw_fast.ops.fingerprint import BINS, STEP_BITS, read_fingerprint, shift_fingerprint
from srdw_fast.ops.tensors.entry import Entry, is_unstacked, matrix_shape, stacked
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.table import Span
from srdw_fast.stored.directory import Directory
from srdw_fast.stored.plan import Places, Plan, Slot

PILOT, MESSAGE, COPY = (slice(start, start + codes.LENGTH) for start in range(0, BINS, codes.LENGTH))

# A matrix of any size disturbs the outputs about equally for a given relative change, while its say in a reading grows
# with its size. So its weight, in both reading and shifting, is proportional to its size, up to that of the model's
# fourth largest matrix. The few larger ones (embeddings, heads) are the likeliest to be replaced: past _KNEE elements
# their weight falls again, so that none holds more of the mark than a matrix of that size.
_FULL_WEIGHT, _SIZE_RANGE = 1024, 16
_OUTLIERS, _LEAST_FULL_SIZE, _KNEE = 3, 1 << 19, 1 << 21

BY_SHAPE = ", neighbours included"  # among the placements, that of release 0.2.0
_WHOLE = ", stacks taken whole"

_LEAST_SHARE, _MARGIN = 0.2, 2  # a network's share of the mark, and how far above its remainder it must stand

MAX_STEP = (1 << STEP_BITS - 1) // _FULL_WEIGHT  # half a binade


def _ranks(shapes: Iterable[tuple[int, int] | None]) -> list[int]:
    """For shapes in natural name order, how many earlier ones are the same."""
    seen: Counter[tuple[int, int] | None] = Counter()
    found = []
    for shape in shapes:
        found.append(seen[shape])
        seen[shape] += 1
    return found


def slots_by_shape(entries: Sequence[Entry], whole: bool = False) -> dict[int, Slot]:
    """The slots of a network that consists of just these tensors. Release 0.2.0 took every dictionary for one.

    A stack counts as its matrices do. Release 0.2.0 took it `whole`, and left it out if they were very large.
    """
    large = ((n, entry) for n, entry in enumerate(entries) if entry.count >= MIN_ELEMENTS and is_matrix(entry))
    matrices = {number: entry for number, entry in large if not (whole and is_unstacked(entry.shape))}
    sizes = [entry.count // (1 if whole else stacked(entry.shape)) for entry in matrices.values()]
    largest = sorted(sizes, reverse=True) or [1]
    full = max([*largest[_OUTLIERS : _OUTLIERS + 1], min(largest[0], _LEAST_FULL_SIZE)])
    chosen = {}
    for number, size, rank in zip(matrices, sizes, _ranks(entry.matrix for entry in matrices.values()), strict=True):
        if size * _SIZE_RANGE >= full:
            rising, falling = _FULL_WEIGHT * size // full, _FULL_WEIGHT**2 * max(full, _KNEE) // size
            chosen[number] = Slot(rank, min(_FULL_WEIGHT, rising, math.isqrt(falling)))
    return chosen


def placements(
    entries: Sequence[Entry], place: Callable[..., dict[int, Slot]] = slots_by_shape
) -> dict[str, dict[int, Slot]]:
    """Each different way in which the matrices may have been placed, by a few words for a report.

    The first is the one that marking uses, and an ordinary model has no other. None depends on a key.
    """
    contents = sort_out(entries)
    found = _placements(entries, contents, place)
    if any(stacked(entry.shape) > 1 for entry in entries if entry.count >= MIN_ELEMENTS):
        earlier = _placements(entries, contents, partial(place, whole=True))
        found.pop(BY_SHAPE, None)
        ways = {BY_SHAPE: earlier.pop(BY_SHAPE, earlier[""])} | {words + _WHOLE: own for words, own in earlier.items()}
        for words, chosen in ways.items():
            if chosen and chosen not in found.values():
                found[words] = chosen
    return found


def _placements(
    entries: Sequence[Entry], contents: Contents, place: Callable[[Sequence[Entry]], dict[int, Slot]]
) -> dict[str, dict[int, Slot]]:
    def among(numbers: list[int]) -> dict[int, Slot]:
        return {numbers[at]: slot for at, slot in place([entries[number] for number in numbers]).items()}

    marked, alone = dict[int, Slot](), {}
    networks, small = contents.networks, contents.small
    for index, network in enumerate(networks, 1):
        own = among(network.own + small)
        marked |= own | {number: own[first] for number, first in network.twins.items() if first in own}
        words = f" of network {index}" if len(networks) > 1 else ", without neighbours"
        alone[words] = own if network.distinct == network.own else among(network.distinct + small)
    marked |= {n: replace(marked[n], mask=mask) for n, mask in masks.find_masks(entries).items() if n in marked}
    found = {"": {number: marked[number] for number in sorted(marked) if number not in contents.copies}}
    if contents.copies or len(networks[0].own) + len(small) < len(entries):
        alone[BY_SHAPE] = {number: slot for number, slot in place(entries).items() if number not in contents.blank}
    for words, chosen in alone.items():
        if chosen and chosen not in found.values():
            found[words] = chosen
    return found


def slots(entries: Sequence[Entry]) -> dict[int, Slot]:
    """The matrices that take the fingerprint. Each network is placed as if it were alone, and twins share a slot."""
    return placements(entries)[""]


def ranks_by_name(directory: Directory) -> dict[str, int]:
    """The rank that each matrix had when it was marked."""
    layouts = {name: item.layout for item in directory.listings for name in item.names[: 1 if item.tied else None]}
    marked = sorted((name for name, layout in layouts.items() if layout.count >= MIN_ELEMENTS), key=natural)
    shapes = (matrix_shape(layouts[name].shape) if layouts[name].dtype in FORMATS else None for name in marked)
    ranks = dict(zip(marked, _ranks(shapes), strict=True))
    return ranks | {name: ranks[i.names[0]] for i in directory.listings if i.names[0] in ranks for name in i.names[1:]}


@dataclass(frozen=True)
class Reading:
    slots: dict[int, Slot]
    sums: np.ndarray
    masses: dict[int, int]
    boost: float = 1  # how much higher the targets must be, if each of several networks is to read well alone

    def renumbered(self, numbers: dict[int, int]) -> "Reading":
        """The same sums, but only the matrices in `numbers`, under their new numbers, are left to be moved."""
        kept = {old: new for old, new in numbers.items() if old in self.slots}
        slots = {new: self.slots[old].unmasked for old, new in kept.items()}
        return Reading(slots, self.sums, {new: self.masses[old] for old, new in kept.items()}, self.boost)


def read(entries: Sequence[Entry], key: Key, chosen: dict[int, Slot], layer: int = 0) -> Reading:
    """Layer 0 is the fingerprint's own pattern, and those from 1 are a payload's."""
    seen, groups = Counter[tuple[tuple[int, int], int]](), defaultdict[int, dict[int, Slot]](dict)
    for number, slot in chosen.items():
        place = entries[number].matrix, slot.rank
        groups[seen[place]][number] = slot
        seen[place] += 1
    readings = [_read(entries, key, group, layer) for group in list(groups.values()) or [{}]]
    sums, masses = np.sum([one.sums for one in readings], 0), {n: m for one in readings for n, m in one.masses.items()}
    return Reading(chosen, sums, masses, _boost(readings, sums) if len(readings) > 1 else 1)


def _read(entries: Sequence[Entry], key: Key, chosen: dict[int, Slot], layer: int) -> Reading:
    plain = [number for number, slot in chosen.items() if not slot.mask]
    sums, found = read_fingerprint([span(entries[number], key, chosen[number], layer) for number in plain])
    masses = dict(zip(plain, found.tolist(), strict=True))
    for number, slot in chosen.items():
        if slot.mask:
            more, found = read_fingerprint([span(masks.applied(entries[number], slot.mask), key, slot, layer)])
            sums, masses[number] = sums + more, int(found[0])
    return Reading(chosen, sums, masses)


def _boost(readings: Sequence[Reading], sums: np.ndarray) -> float:
    """Networks that share slots share steps, which cancel only the sum of their readings. Each keeps a remainder."""
    levers = [sum(one.masses[number] * slot.weight for number, slot in one.slots.items()) for one in readings]
    energy, boost = math.fsum(np.square(sums.astype(np.float64)).tolist()), 1.0
    for one, lever in zip(readings, levers, strict=True):
        if energy and lever > _LEAST_SHARE * sum(levers):
            remainder = math.fsum(np.square(one.sums * (sum(levers) / lever) - sums).tolist())
            boost = max(boost, _MARGIN * math.sqrt(remainder / energy))
    return boost


def first_summary(key: Key, readings: Iterable[np.ndarray]) -> bytes | None:
    """Of the message, from the first reading whose bins hold one."""
    return next(filter(None, (codes.decode(key, sums[MESSAGE]) for sums in readings)), None)


def shift(tensors: Tensors, key: Key, plan: Plan, kept: Places, undo: bool = False) -> None:
    """Applies the fingerprint, or undoes it, on all weights but the plan's spared ones and those in `kept`."""
    spared = patches.read(tensors, patches.union(plan.spared, kept))
    for index, layer in enumerate(plan.layers):
        spans = [
            replace(span(tensors[number], key, slot, index), grid=FORMATS[plan.grids[number]])
            for number, slot in layer.slots.items()
            if number in tensors
        ]
        shift_fingerprint(spans, layer.steps, undo)
    patches.write(tensors, spared)


def span(entry: Entry, key: Key, slot: Slot, layer: int = 0) -> Span:
    return Span(entry, seed=seed(entry.matrix, key, slot, layer), setting=slot.weight)


def seed(shape: tuple[int, int], key: Key, slot: Slot, layer: int) -> int:
    place = b"%d %d %d" % (*shape, slot.rank)
    return key.seed("payload slot", b"%d %b" % (layer, place)) if layer else key.seed("fingerprint slot", place)
