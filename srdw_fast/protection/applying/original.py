"""Reads an unmarked model once, for all the copies that are made of it."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.marks import chance, digits, names
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, Bearers, find_bearers, is_large
from srdw_fast.marks.bearers.memory import remembering
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE
from srdw_fast.marks.low_rank import planning as low_rank
from srdw_fast.marks.scales import planning as scale_planning
from srdw_fast.marks.seal import frames, lodging
from srdw_fast.ops import collector
from srdw_fast.ops.survey import survey_later
from srdw_fast.ops.tensors import traffic
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.applying.edits import Edit, to_patches
from srdw_fast.protection.applying.options import Options, spellings
from srdw_fast.protection.applying.quantised import NO_ROOM_FOR_SEAL, Quantised, study_scales
from srdw_fast.protection.dequantising import arrangements, holders
from srdw_fast.protection.recognition import recognise, sketched
from srdw_fast.protection.record import digests_later, model_digest
from srdw_fast.protection.verifying import Findings, examine
from srdw_fast.stored import packing
from srdw_fast.stored.low_rank import Projection, Push
from srdw_fast.stored.plan import Slot
from srdw_fast.stored.record import Patches
from srdw_fast.stored.scales import Window
from srdw_fast.stored.sketch import Known

_FAINTEST = -3  # log10 of the bound from which an owned model counts as bearing some of its fingerprint
_HINT = -4  # and that of a pilot from which the model is examined in full, as it is if it has a frame


@dataclass(frozen=True)
class Original:
    """What all marked copies of one model have in common."""

    everything: list[Entry]  # in natural order
    entries: list[Entry]  # the same, less the copies; their places here are their numbers
    copies: dict[int, list[Entry]]
    bearers: Bearers
    digest: bytes
    reading: pattern.Reading
    sketches: list[Known]
    edits: Patches
    options: Options  # its seal's settings use plain names
    excluded: tuple[int, ...]
    earlier: Findings | None  # of the marks that it bears already, under this key
    pushes: dict[int, Push]  # of the low-rank pattern
    projections: tuple[Projection, ...]
    quantised: Quantised | None
    holders: list[Window]  # scales that could hold the directory
    placed: dict[int, Slot]  # the fingerprint's matrices, by their places in `everything`
    numbers: list[int]  # for each of `everything`, its number or that of the tensor that it equals

    @cached_property
    def names(self) -> list[list[str]]:
        return [entry.names for entry in self.everything]

    @property
    def is_written(self) -> bool:
        """Whether working a copy out already writes to its memory."""
        return bool(self.edits or self.pushes or self.scales or self.holders)

    @property
    def scales(self) -> scale_planning.Plan | None:
        return self.quantised.plan if self.quantised else None

    @property
    def choices(self) -> list[Any]:
        """What else decides the marks. It is empty by default, which keeps such copies' ids the same."""
        chosen: list[Any] = [self.options.max_change, self.options.payload]
        chosen += [self.excluded] if self.excluded else []
        chosen += [{number: push.to_row() for number, push in self.pushes.items()}] if self.pushes else []
        chosen += [["scales", self.scales.size]] if self.scales else []
        chosen += [["min_change", self.options.min_change]] if self.options.min_change else []
        return [] if chosen == [MAX_CHANGE, None] else chosen

    @property
    def identity(self) -> bytes:
        """A keyed digest of all that its copies have in common."""
        described = [self.digest, self.names, list(self.edits.items()), *self.choices]
        return hashlib.sha256(packing.plain(described)).digest()

    @property
    def has_fingerprint(self) -> bool:
        return bool(self.earlier and self.earlier.recognition.evidence.log10_p < _FAINTEST)


@collector.paused()
@remembering()
def study(
    source: Sequence[Entry],
    key: Key,
    options: Options,
    edits: Sequence[Edit] = (),
    part: str = "",
) -> Original:
    """Reads the model before it is marked, and refuses one that cannot be."""
    everything, given = names.in_order(source)
    options = replace(options, seal=options.seal.for_plain_names(given))
    large = [entry for entry in everything if is_large(entry)]
    with traffic.together():
        digests, surveys, framed = digests_later(everything, key), survey_later(large), frames.seek_later(large, key)
        with traffic.at_once():
            seen = recognise(everything, key, None, ())
    # Equal large tensors are a tie that saving has undone. They get the same marks, so that it can be tied again.
    edited = {everything[number]: patch for number, patch in to_patches(edits, everything, given).items()}
    entries: list[Entry] = []
    kept, copies, firsts, numbers = [], defaultdict(list), dict[object, int](), []
    for entry, digest in zip(everything, digests(), strict=True):
        identity = (entry.dtype, entry.shape, digest) if is_large(entry) and entry not in edited else entry
        numbers.append(firsts.setdefault(identity, len(entries)))
        if numbers[-1] < len(entries):
            copies[numbers[-1]].append(entry)
        else:
            entries.append(entry)
            kept.append(digest)
    excluded = tuple(
        number
        for number, entry in enumerate(entries if options.exclude else ())
        for tie in [(entry, *copies.get(number, ()))]
        if options.excludes(spelt for one in tie for name in one.names for spelt in spellings(part, given[name], name))
    )
    if clash := next((entries[number] for number in excluded if entries[number] in edited), None):
        raise InputError(f"{given[clash.name]!r} is excluded, so it cannot be edited")
    free = {entry: number for number, entry in enumerate(entries) if number not in excluded}
    ways = arrangements(everything)
    scales = {scale.entry for entry in ways[0] if entry.view for scale in entry.view.scales}
    trained = find_bearers(entries, dict(zip(large, surveys(), strict=True)))
    bearers = {n: found for n, found in trained.items() if entries[n] in free and entries[n] not in scales}
    windows = holders(entries) if len(ways) > 1 else []
    spare = [w for w in windows if entries[w.number] in free and w.number not in copies]
    if not (bearers or spare):
        if any(entry.view and entry.view.is_packed for entry in ways[0]):
            raise InputError(NO_ROOM_FOR_SEAL)
        raise InputError(
            f"the model is too small to mark: it needs a floating-point tensor of {MIN_ELEMENTS:,} or more trained, "
            f"unquantised weights{' that is not excluded' if excluded else ''}"
        )
    reading = seen.blind.renumbered(renumbering(everything, entries))
    with traffic.together():
        guesses = digits.read_later(everything, key, digits.PILOT.stop)
        with traffic.at_once():
            sketches = list(sketched(entries, {n: slot for n, slot in reading.slots.items() if n in bearers}).values())
    new_values = {number: edited[entry] for number, entry in enumerate(entries) if entry in edited}
    read = bearers, model_digest(kept), reading, sketches
    pilot = digits.pilot(key)
    hint = min([seen.evidence.log10_p, *(chance.correlation(signs, pilot)[1] for signs in guesses())])
    findings = examine(everything, key) if hint < _HINT or framed() or lodging.read(entries, key, windows) else None
    earlier = findings if findings and findings.report.owned else None
    second = _low_rank(entries, key, options, {entries[number] for number in excluded})
    floats = () if options.payload or new_values else bearers  # those need the fingerprint, and their exact values
    quantised = study_scales(ways, seen.blind, free, floats, key, options.max_change)
    chosen = new_values, options, excluded, earlier
    return Original(
        everything, entries, dict(copies), *read, *chosen, *second, quantised, spare, seen.blind.slots, numbers
    )


def _low_rank(
    entries: Sequence[Entry], key: Key, options: Options, excluded: set[Entry]
) -> tuple[dict[int, Push], tuple[Projection, ...]]:
    plan = options.low_rank or low_rank.Plan()
    if options.base is not None and options.max_change:
        plan = low_rank.plan(entries, options.base, key, options.max_change, excluded)
    named = ((n, entry.name) for n, entry in enumerate(entries if plan.pushes else ()) if entry not in excluded)
    return {number: plan.pushes[name] for number, name in named if name in plan.pushes}, plan.projections


def refuse_idle_base(base: Any, *parts: Original) -> None:
    """A base that the user gave, and that leads to no pattern or could not help to read it, is a slip."""
    if base is not None and not parts[0].options.max_change:
        raise InputError("a base asks for the low-rank pattern, but max_change=0 allows none")
    if base is not None and not any(one.bases for part in parts for one in part.projections):
        raise InputError(
            "the model is no fine-tune or adapter of this base: none of its matrices is a changed one of the base's, "
            "or has LoRA factors that are named after one"
        )


def refuse_restorable(*parts: Original) -> None:
    """Marks pile up, so a model that can be restored must be. One that has changed is marked over its old marks."""
    if all(part.earlier and part.earlier.sealed.restorable for part in parts):
        raise InputError("this model already bears this key's mark: restore it first, or protect the original")


def renumbering(everything: Sequence[Entry], entries: Sequence[Entry]) -> dict[int, int]:
    """For each place in `everything`, that tensor's number among `entries`, unless it is a copy."""
    numbers = {entry: number for number, entry in enumerate(entries)}
    return {place: numbers[entry] for place, entry in enumerate(everything) if entry in numbers}
