"""Checks a suspect's blocks against the seal: by a directory, or by the block tags alone if that is lost."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import chance
from srdw_fast.marks.bearers.choosing import find_bearers, is_large
from srdw_fast.marks.changes import Change, in_blocks
from srdw_fast.marks.seal import tags
from srdw_fast.marks.seal.comparison import compare
from srdw_fast.marks.seal.gauge import Gauge
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.stored.directory import Directory, Layout, Listing
from srdw_fast.stored.scales import Window


@dataclass(frozen=True)
class Inspection:
    changes: list[Change]
    matches: list[tuple[int, int]]  # a listing's number, and that of the suspect's tensor which answers to it
    valid: int  # blocks that hold their own right tag; a listed tag also fits the unmarked original, so proves nothing
    tried: int
    log10_p: float
    copy_id: int | None


def by_directory(
    entries: Sequence[Entry], key: Key, directory: Directory, holders: Sequence[Window] = ()
) -> Inspection:
    gauge = Gauge(entries, key, directory, holders)
    if (found := gauge.found) is None:
        result = compare(entries, directory.listings, gauge.expected, gauge.measure)
    elif (found != gauge.wanted).any():
        result = compare(entries, directory.listings, gauge.expected, lambda _: found)
    else:
        count, matches = int(gauge.own.sum()), list(enumerate(range(len(entries))))
        return Inspection([], matches, count, count, chance.coincidences(count, count, tags.BITS), directory.copy_id)
    own = gauge.own
    # A block that stands in the suspect twice is one coincidence, not two.
    valid, tried = len(set(result.wanted[own & ~result.wrong].tolist())), int(own.sum())
    log10_p = chance.among(chance.coincidences(valid, tried, tags.BITS), result.pairings)
    return Inspection(result.changes, result.matches, valid, tried, log10_p, directory.copy_id)


def by_vote(entries: Sequence[Entry], key: Key, settings: SealSettings) -> Inspection:
    """Takes the copy id on which most blocks agree. What holds no tag of its own is unverifiable."""
    bearers = find_bearers(entries)
    # Damage can hide a tensor's grid, or make it look like no bearer: try each large tensor on each grid in the model.
    grids = sorted({found.grid for found in bearers.values()}, key=lambda grid: grid.code)
    guesses = [
        (index, settings.layout(entry, grid))
        for index, entry in enumerate(entries)
        if is_large(entry)
        for grid in grids
        if grid in entry.format.grids()
    ]
    blocks = tags.Blocks([(entries[index], layout) for index, layout in guesses], key)
    carriers = blocks.carriers()
    pads = [tags.pads(key, entries[index].name, layout) for index, layout in guesses]
    ids = blocks.values(carriers) - np.concatenate([np.empty(0, np.uint64), *pads])
    # Guesses at one block share its pad, and agree trivially where they see no carriers: each block votes once.
    full = carriers.full
    ballots = np.unique(np.stack([ids, np.concatenate([ids[:0], *pads])], axis=1)[full], axis=0)
    candidates, votes = np.unique(ballots[:, 0], return_counts=True)
    valid = int(votes.max(initial=0))
    copy_id = int(candidates[votes.argmax()]) if valid > 1 else None
    verdicts: dict[int, tuple[Layout, np.ndarray, np.ndarray]] = {}
    for guess, (index, layout) in enumerate(guesses if copy_id is not None else ()):
        right = (ids[blocks.of(guess)] == np.uint64(copy_id or 0)) & full[blocks.of(guess)]
        if right.any() or (index in bearers and index not in verdicts):
            verdicts[index] = layout, right, full[blocks.of(guess)]
    changes = []
    for index, entry in enumerate(entries):
        if index not in verdicts:
            changes.append(Change(entry.name, "unverifiable", 0, entry.count))
            continue
        layout, right, tagged = verdicts[index]
        changes += in_blocks(entry.name, "modified", tagged & ~right, layout.block, entry.count)
        changes += in_blocks(entry.name, "unverifiable", ~tagged, layout.block, entry.count)
    return Inspection(changes, [], valid, len(ids), chance.coincidences(valid, len(ids), tags.BITS, free=1), copy_id)


def copy_ids(entries: Sequence[Entry], key: Key, directory: Directory) -> np.ndarray:
    """The copy id that each block would vouch for, if it were an untouched block of any copy of this model.

    A tensor under a name that the directory lacks is tried as each of the directory's tensors of its dtype and shape.
    """
    named, alike = dict[object, list[Listing]](), defaultdict(list)
    for listing in (directory.listings[number] for number in directory.grids):
        named |= {(name, listing.layout.dtype, listing.layout.shape): [listing] for name in listing.names}
        alike[listing.layout.dtype, listing.layout.shape].append(listing)
    guesses = defaultdict(list)
    for entry in entries:
        for listing in named.get((entry.name, entry.dtype, entry.shape)) or alike[entry.dtype, entry.shape]:
            guesses[entry, listing.layout].append(listing.names[0])
    blocks = tags.Blocks(list(guesses), key)
    values, votes = blocks.values(blocks.carriers()), [np.empty((0, 2), np.uint64)]
    for at, ((_, layout), names) in enumerate(guesses.items()):
        for pads in (tags.pads(key, name, layout) for name in names):
            votes.append(np.stack([values[blocks.of(at)] - pads, pads], 1)[blocks.own[blocks.of(at)]])
    # A block that stands in the suspect twice is one coincidence, not two.
    return np.unique(np.concatenate(votes).view("V16")).view(np.uint64)[::2]
