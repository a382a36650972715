"""Compares a suspect's tensors with a list of them, block by block: for the seal and for the manifest."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.marks.changes import Change, in_blocks
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.stored.directory import Layout, Listing

# Gives one value for each block of the tensors, in order.
Measure = Callable[[Sequence[tuple[Entry, Layout]]], np.ndarray]


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    matches: list[tuple[int, int]]  # a listing's number, and that of the suspect's tensor which answers to it
    wanted: np.ndarray  # for each block of the matches, which are what `measure` was last given
    wrong: np.ndarray
    pairings: int  # how many ways of matching were open


def compare(
    entries: Sequence[Entry], listings: Sequence[Listing], expected: Sequence[np.ndarray], measure: Measure
) -> Comparison:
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
    renamed = _renames(entries, strangers, absent, listings, expected, measure)
    for number, name in absent:
        if name in renamed:
            entry = entries[renamed[name]]
            changes.append(Change(entry.name, "renamed", 0, entry.count, was=name))
            matches.append((number, renamed[name]))
        else:
            changes.append(Change(name, "missing", 0, listings[number].layout.count))
    for index in sorted(set(strangers) - set(renamed.values())):
        changes.append(Change(entries[index].name, "added", 0, entries[index].count))

    values = measure([(entries[index], listings[number].layout) for number, index in matches])
    wanted = np.concatenate([values[:0], *(expected[number] for number, _ in matches)])
    wrong, firsts = values != wanted, np.cumsum([0, *(len(expected[number]) for number, _ in matches)])
    for match in dict.fromkeys((np.searchsorted(firsts, np.flatnonzero(wrong), "right") - 1).tolist()):
        number, entry = matches[match][0], entries[matches[match][1]]
        name = next((name for name in entry.names if numbers.get(name) == number), entry.name)
        own = wrong[firsts[match] : firsts[match + 1]]
        changes += in_blocks(name, "modified", own, listings[number].layout.block, entry.count)
    return Comparison(changes, matches, wanted, wrong, 1 + len(strangers) * len(absent))


def _renames(
    entries: Sequence[Entry],
    strangers: list[int],
    absent: list[tuple[int, str]],
    listings: Sequence[Listing],
    expected: Sequence[np.ndarray],
    measure: Measure,
) -> dict[str, int]:
    """For an absent name, an unknown tensor that has its first block."""
    if not strangers or not absent:
        return {}
    layouts = defaultdict(set)
    for layout in (listings[number].layout for number, _ in absent):
        layouts[layout.dtype, layout.shape].add(layout)
    guesses = [(index, layout) for index in strangers for layout in layouts[entries[index].dtype, entries[index].shape]]
    values, first = measure([(entries[index], layout) for index, layout in guesses]), 0
    waiting: defaultdict[tuple[Layout, bytes], deque[int]] = defaultdict(deque)
    for index, layout in guesses:
        waiting[layout, values[first : first + layout.blocks][:1].tobytes()].append(index)
        first += layout.blocks
    renamed, taken = {}, set()
    for number, name in absent:
        queue = waiting[listings[number].layout, expected[number][:1].tobytes()]
        while queue and queue[0] in taken:
            queue.popleft()
        if queue:
            renamed[name] = queue[0]
            taken.add(queue[0])
    return renamed
