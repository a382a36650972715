"""Checks a suspect's blocks against the seal: by a directory, or by the block tags alone if that is lost."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import chance, tags
from srdw_fast.marks.changes import Change, in_blocks
from srdw_fast.marks.directory import Directory, Layout
from srdw_fast.marks.hosts import find_hosts, is_large
from srdw_fast.marks.seal import SealSettings
from srdw_fast.ops.entry import Entry


@dataclass(frozen=True)
class Inspection:
    changes: list[Change]
    matches: list[tuple[int, int]]  # a listing's number, and that of the suspect's tensor which answers to it
    valid: int  # blocks that hold their own right tag; a listed tag also fits the unmarked original, so proves nothing
    tried: int
    log10_p: float
    copy_id: int | None


def by_directory(entries: Sequence[Entry], key: Key, directory: Directory) -> Inspection:
    listings, expected = directory.listings, _expected(key, directory)
    numbers = {name: number for number, listing in enumerate(listings) for name in listing.names}
    changes, matches, strangers, present = [], [], [], set()
    for index, entry in enumerate(entries):
        known = {numbers[name]: name for name in reversed(entry.names) if name in numbers}
        present.update(entry.names)
        if not known:
            strangers.append(index)
        for number, name in known.items():
            if (entry.dtype, entry.shape) == (listings[number].layout.dtype, listings[number].layout.shape):
                matches.append((number, index))
            else:
                changes.append(Change(name, "modified", 0, entry.count))
    absent = [
        (number, name)
        for number, listing in enumerate(listings)
        if not (listing.tied and present.intersection(listing.names))
        for name in (listing.names[:1] if listing.tied else listing.names)
        if name not in present
    ]
    for (number, name), stranger in _renames(entries, strangers, absent, key, directory, expected):
        if stranger is None:
            changes.append(Change(name, "missing", 0, listings[number].layout.count))
        else:
            changes.append(Change(entries[stranger].name, "renamed", 0, entries[stranger].count, was=name))
            matches.append((number, stranger))
    matched = {index for _, index in matches}
    changes += [
        Change(entries[index].name, "added", 0, entries[index].count) for index in strangers if index not in matched
    ]

    blocks = tags.Blocks([(entries[index], listings[number].layout) for number, index in matches], key)
    wanted = np.concatenate([np.empty(0, np.uint64), *(expected[number] for number, _ in matches)])
    carriers = blocks.carriers()
    wrong = (blocks.values(carriers) != wanted) | (blocks.own & ~carriers.full)
    for match in np.unique(np.searchsorted(blocks.firsts, np.flatnonzero(wrong), "right") - 1).tolist():
        number, entry = matches[match][0], entries[matches[match][1]]
        name = next((name for name in entry.names if numbers.get(name) == number), entry.name)
        changes += in_blocks(name, "modified", wrong[blocks.of(match)], listings[number].layout.block, entry.count)
    # A block that stands in the suspect twice is one coincidence, not two.
    valid, tried = len(np.unique(wanted[blocks.own & ~wrong])), int(blocks.own.sum())
    log10_p = chance.among(chance.coincidences(valid, tried, tags.BITS), 1 + len(strangers) * len(absent))
    return Inspection(changes, matches, valid, tried, log10_p, directory.copy_id)


def by_vote(entries: Sequence[Entry], key: Key, settings: SealSettings) -> Inspection:
    """Takes the copy id on which most blocks agree. What holds no tag of its own is unverifiable."""
    hosts = find_hosts(entries)
    # Damage can hide a tensor's grid, or make it look like no host: try each large tensor on each grid in the model.
    grids = sorted({found.grid for found in hosts.values()}, key=lambda grid: grid.code)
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
        if right.any() or (index in hosts and index not in verdicts):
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


def _expected(key: Key, directory: Directory) -> list[np.ndarray]:
    """What `Blocks.values` gives for each listing's tensor, if it is intact."""
    expected, start = [], 0
    for listing in directory.listings:
        layout = listing.layout
        values = listed = directory.tags[start : start + layout.listed]
        start += len(listed)
        if layout.grid:
            values = tags.pads(key, listing.names[0], layout) + np.uint64(directory.copy_id)
            if layout.bare:
                values[list(layout.bare)] = listed
        expected.append(values)
    return expected


def _renames(
    entries: Sequence[Entry],
    strangers: list[int],
    absent: list[tuple[int, str]],
    key: Key,
    directory: Directory,
    expected: list[np.ndarray],
) -> list[tuple[tuple[int, str], int | None]]:
    """Pairs each absent name with an unknown tensor that has its first block, if there is one."""
    if not strangers or not absent:
        return [(item, None) for item in absent]
    layouts = defaultdict(set)
    for number, _ in absent:
        layout = directory.listings[number].layout
        layouts[layout.dtype, layout.shape].add(layout)
    guesses = [(i, layout) for i in strangers for layout in layouts[entries[i].dtype, entries[i].shape]]
    blocks = tags.Blocks([(entries[index], layout) for index, layout in guesses], key)
    values = blocks.values(blocks.carriers())
    waiting: defaultdict[tuple[Layout, bytes], deque[int]] = defaultdict(deque)
    for guess, (index, layout) in enumerate(guesses):
        waiting[layout, values[blocks.of(guess)][:1].tobytes()].append(index)
    pairs, taken = [], set()
    for number, name in absent:
        queue = waiting[directory.listings[number].layout, expected[number][:1].tobytes()]
        while queue and queue[0] in taken:
            queue.popleft()
        pairs.append(((number, name), queue[0] if queue else None))
        taken.add(pairs[-1][1])
    return pairs
